"""The commands, flags and outputs that releases have documented. A later one may only add to them.

These tests use public names alone, so they also pass when copied into the release `3dfca1d`.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from support import pack
from support.files import Model, error, sizes
from support.originals import FIXTURES, projector_of

GEMMA = FIXTURES / "gemma2.gguf"

FLAGS = {
    "inspect": ["--json"],
    "tokenize": ["--json", "--no-special"],
    "detokenize": ["--special"],
    "encode": ["-o", "--output", "-f", "--prompt-file", "--layer", "--chat", "--device"],
    "demo": ["-o", "--output"],
    "doctor": ["--device"],
}


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name, command, capsys):
    with pytest.raises(SystemExit):
        command(name, "--help")
    offered = capsys.readouterr().out.replace(",", " ").split()
    assert [flag for flag in FLAGS[name] if flag not in offered] == []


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
        ("a.lora_up.weight", "LoRA", None),
        ("decoder.conv_in.weight", "VAE", None),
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
    assert (found["ids"], found["pieces"]) == ([354, 337], ["a", "▁cat"])
    assert command("detokenize", GEMMA, 2, 354, 337)[1] == "a cat\n"
    assert command("detokenize", "--special", GEMMA, 2, 354, 337)[1] == "<bos>a cat\n"


def test_encode_writes_what_format_version_1_held(command, tmp_path):
    """The stored file is the output of this same command at `3dfca1d`."""
    stored, output = FIXTURES / "released/encoding-1.safetensors", tmp_path / "out.safetensors"
    (tmp_path / "prompts.txt").write_text("\n café 猫 \n", "utf-8")
    options = ["-f", tmp_path / "prompts.txt", "--chat", "--layer", -2, "--device", "cpu"]
    assert command("encode", GEMMA, "a red fox", *options, "-o", output)[0] == 0
    found, released = load_file(output), load_file(stored)
    assert {k: v.dtype for k, v in found.items()} == {k: v.dtype for k, v in released.items()}
    for number in (0, 1):
        assert torch.equal(found[f"input_ids.{number}"], released[f"input_ids.{number}"])
        assert error(found[f"hidden_states.{number}"], released[f"hidden_states.{number}"]) < 1e-5
    with safe_open(output, "pt") as ours, safe_open(stored, "pt") as theirs:
        assert ours.metadata() == theirs.metadata()


def test_doctor_with_the_compiled_kernels_off(tmp_path):
    done = subprocess.run(
        [sys.executable, pack.__file__, "doctor", "--device", "cpu"],
        env=os.environ | {"LAZYGGUF_KERNELS": "torch"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    device, _, heading, *rows = done.stdout.splitlines()
    assert device.startswith("Device: cpu") and len(rows) >= 25
    assert heading == "Type     Decode  Fused   Agrees with CPU  Why"
    for row in rows:
        assert row.split()[1:4] == ["torch", "none", "yes"]
        assert row.endswith("LAZYGGUF_KERNELS=torch is set")


def test_a_refusal_is_one_line_and_the_status_1(command, tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    status, output, errors = command("inspect", tmp_path / "page.gguf")
    assert (status, output, errors.count("\n")) == (1, "", 1) and "page.gguf" in errors
