"""The commands, flags and outputs that releases have documented. A later one may only add to them.

These tests use public names alone, so they also pass when copied into the release `800c6ca`.
"""

import hashlib
import json
import re
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.files import Model, sizes
from support.folders import encodings_in
from support.originals import FIXTURES, projector_of, seeded
from support.sources import as_wan

GEMMA = FIXTURES / "gemma2.gguf"
QUANTIZED = FIXTURES / "released/llama-Q8_0.gguf"

# For each command: its positional arguments, its switches, and its options that take a value.
ARGUMENTS = {
    "inspect": ("FILE", "--json", ""),
    "verify": ("FILE", "", ""),
    "tokenize": ("FILE TEXT", "--json --no-special", ""),
    "detokenize": ("FILE ID", "--special", ""),
    "encode": (
        "FILE PROMPT",
        "--chat",
        "-o --output --output-dir -f --prompt-file --column --layer --device --dtype --ray "
        "--workers --comfyui --type --with --mmproj --cache-dir --cache-size",
    ),
    "quantize": (
        "SOURCE",
        "--force",
        "-o --output --type --size --calibrate --imatrix --like --comfyui --device",
    ),
    "export": ("FILE", "--force", "-o --output --dtype --mmproj"),
    "compare": ("A B", "--json --force", "--prompts --plot --like --comfyui --device"),
    "demo": ("", "", "-o --output"),
    "doctor": ("", "", "--device"),
}
TYPES = [
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
    *("Q2_K_S", "IQ4_NL", "IQ4_XS", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "BF16", "F16", "F32"),
]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments(name, command, capsys):
    def printed_for(*arguments):
        with pytest.raises(SystemExit):
            command(name, *arguments)
        return "".join(capsys.readouterr())

    positionals, switches, options = map(str.split, ARGUMENTS[name])
    listed = printed_for("--help").partition("positional arguments:")[2].partition("\n\n")[0]
    assert re.findall(r"^  (\S+)", listed, re.MULTILINE) == positionals
    for switch in switches:
        assert f"argument {switch}: ignored explicit argument" in printed_for(f"{switch}=1")
    for option in options:
        refused = re.search(r"argument (\S+): expected one argument", printed_for(option))
        assert option in refused[1].split("/")


@pytest.fixture
def qwen35(tmp_path):
    """An encoder beside its projector."""
    shutil.copy(projector_of("qwen3.5"), tmp_path / "eyes.gguf")
    return shutil.copy(FIXTURES / "qwen3.5.gguf", tmp_path)


def test_inspect_as_json(command, qwen35):
    released = {
        "file": "qwen3.5.gguf",
        "parts": 1,
        "name": "Qwen3.5",
        "contents": "text encoder",
        "architecture": "qwen35",
        "family": "Qwen3.5",
        "node": "CLIPLoaderGGUF",
        "folder": "models/text_encoders",
        "types": [],
        "tensors": 69,
        "parameters": 125076,
        "bytes": 254288,
        "bytes_by_type": {"BF16": 246016, "F32": 8272},
        "tokenizer": {"kind": "gpt2", "split_rules": "qwen35", "tokens": 416},
        "projector": "eyes.gguf",
        "missing": [],
        "missing_is_checked": True,
        "memory": 349264,
    }
    found = json.loads(command("inspect", "--json", qwen35)[1])
    assert {key: found[key] for key in released} == released


def test_inspect_as_text(command, qwen35):
    released = [
        "File:         qwen3.5.gguf",
        "Name:         Qwen3.5",
        "Holds:        text encoder, Qwen3.5",
        "Architecture: qwen35",
        "Folder:       models/text_encoders",
        "Node:         CLIPLoaderGGUF",
        "Parameters:   125.08 thousand in 69 tensors",
        "Size:         254.29 kB",
        "              246.02 kB as BF16",
        "              8.27 kB as F32",
        "Tokenizer:    gpt2 (qwen35), 416 tokens",
        "Projector:    eyes.gguf",
        "Missing:      nothing",
    ]
    found = command("inspect", qwen35)[1].splitlines()
    assert [line for line in found if line in released] == released


def test_inspect_at_a_size_that_comfyui_has(command, tmp_path):
    model = Model.fixture("qwen3.5").set(embedding_length=2048).resized(sizes(2048))
    model.resized({"attn_qkv": lambda shape: (shape[0], 2048)})
    path = model.write(tmp_path / "m.gguf")
    found = json.loads(command("inspect", "--json", path)[1])
    assert found["uses"] == [{"models": "Text generation", "node": "CLIPLoaderGGUF", "types": []}]
    assert found["notes"] == []
    assert "Type:         any for Text generation" in command("inspect", path)[1].splitlines()


@pytest.mark.parametrize(
    ("tensor", "contents", "node"),
    [
        ("double_blocks.0.a", "diffusion model", "UnetLoaderGGUF"),
        ("a.lora_up.weight", "LoRA", "LoadLoraGGUF"),
        ("decoder.conv_in.weight", "VAE", "LoadVAEGGUF"),
        ("what", "model of an unknown kind", None),
    ],
)
def test_inspect_on_other_files(tensor, contents, node, command, tmp_path):
    path = Model.of({tensor: torch.ones(2)}).write(tmp_path / "m.gguf")
    found = json.loads(command("inspect", "--json", path)[1])
    assert (found["contents"], found["node"]) == (contents, node)


def test_tokenize_and_detokenize(command):
    text = "3 tokens\n      2  '<bos>'\n    354  'a'\n    337  '▁cat'\n"
    assert command("tokenize", GEMMA, "a cat", "a cat")[1] == f"{text}\n{text}"
    (found,) = json.loads(command("tokenize", "--json", "--no-special", GEMMA, "--", "a cat")[1])
    released = {"ids": [354, 337], "pieces": ["a", "▁cat"], "texts": ["a", " cat"], "lost": []}
    assert {key: found[key] for key in released} == released
    assert command("detokenize", GEMMA, 2, 354, 337)[1] == "a cat\n"
    assert command("detokenize", "--special", GEMMA, 2, 354, 337)[1] == "<bos>a cat\n"


def test_verify(command):
    status, printed, _ = command("verify", GEMMA)
    digest = hashlib.sha256(GEMMA.read_bytes()).hexdigest()
    assert status == 0 and printed.startswith(f"File:       gemma2.gguf\nSHA-256:    {digest}\n")


@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16", "float32"])
def test_the_dtypes_of_encode_and_export(dtype, command, tmp_path):
    option, output = ["--dtype", dtype] if dtype else [], tmp_path / "out.safetensors"
    assert command("encode", GEMMA, "a", "--output-dir", tmp_path, *option)[0] == 0
    assert encodings_in(tmp_path)["a"]["hidden_states"].dtype == getattr(torch, dtype or "float32")
    assert command("export", QUANTIZED, "--output", output, *option)[0] == 0
    exported = load_file(output)["model.layers.0.mlp.up_proj.weight"]
    assert exported.dtype == getattr(torch, dtype or "float16")


def test_export_finds_the_projector_unless_told_otherwise(command, qwen35, tmp_path):
    output = tmp_path / "out.safetensors"

    def has_tower(*options):
        assert command("export", qwen35, "-o", output, "--force", *options)[0] == 0
        return any("visual." in key for key in load_file(output))

    assert has_tower() and has_tower("--mmproj", "auto") and not has_tower("--mmproj", "none")
    assert has_tower("--mmproj", (tmp_path / "eyes.gguf").rename(tmp_path / "eyes"))


@pytest.fixture
def file_type_for(command, tmp_path):
    """Quantize a small diffusion model, and return the `general.file_type` that it gets."""
    weights = as_wan({"blocks.0.ffn.0.weight": seeded("weight", (64, 256))})
    save_file(weights, source := tmp_path / "m.safetensors")

    def run(*options):
        output = tmp_path / "m.gguf"
        status, _, errors = command("quantize", source, "--output", output, "--force", *options)
        assert status == 0, errors
        number = gguf.GGUFReader(output).fields["general.file_type"].contents()
        return gguf.LlamaFileType(number).name.partition("_")[2]

    return run


def test_the_types_of_quantize(file_type_for):
    assert [file_type_for("--type", name) for name in TYPES] == TYPES
    assert file_type_for() == "Q4_K_M"


def test_the_units_of_size(file_type_for):
    """As Q8_0 the file has a little over 17,600 bytes."""
    assert file_type_for("--size", "17.5KB") == "Q6_K"
    assert {file_type_for("--size", size) for size in ("17.5KiB", "6GB", "6GiB")} == {"Q8_0"}


def test_compare_as_json_and_as_a_chart(command, tmp_path):
    original = FIXTURES / "llama.gguf"
    found = json.loads(command("compare", original, QUANTIZED, "--json")[1])
    assert (found["paths"], found["nbytes"]) == ([str(original), str(QUANTIZED)], [125024, 71264])
    assert found["weight_error"] == pytest.approx(0.0053499, 1e-3) and found["notes"] == []
    released = {
        "name": "lm_head",
        "types": [["BF16"], ["Q8_0"]],
        "nbytes": [26624, 14144],
        "error": pytest.approx(0.0053548, 1e-3),
        "tensors": {"lm_head.weight": pytest.approx(0.0053548, 1e-3)},
    }
    assert {key: found["layers"][0][key] for key in released} == released
    assert len(found["conditioning"]["prompts"]) == len(found["conditioning"]["errors"]) == 32

    (tmp_path / "p.txt").write_text("a fox")
    options = ["--json", "--prompts", tmp_path / "p.txt", "--plot", tmp_path / "errors.svg"]
    found = json.loads(command("compare", original, QUANTIZED, *options)[1])["conditioning"]
    assert found["prompts"] == ["a fox"]
    assert [found["error"]] == found["errors"] == [pytest.approx(0.0102124, 1e-3)]
    assert "<svg" in (tmp_path / "errors.svg").read_text("utf-8")


def test_doctor_with_the_compiled_kernels_off(command, fresh_choices, monkeypatch):
    monkeypatch.setenv("LAZYGGUF_KERNELS", "torch")
    status, printed, _ = command("doctor", "--device", "cpu")
    device, _, heading, *rows = printed.splitlines()
    assert status == 0
    assert device.startswith("Device: cpu") and len(rows) >= 25
    assert heading == "Type     Decode  Fused   Agrees with CPU  Why"
    for row in rows:
        assert row.split()[1:4] == ["torch", "none", "yes"]
        assert row.endswith("LAZYGGUF_KERNELS=torch is set")


def test_a_refusal_is_one_line_and_the_status_1(command, tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    status, output, errors = command("inspect", tmp_path / "page.gguf")
    assert (status, output, errors.count("\n")) == (1, "", 1) and "page.gguf" in errors
