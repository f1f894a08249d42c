import json
import re
import shutil
import subprocess
import sys

import gguf
import pytest
import torch

from lazygguf import cli
from lazygguf.quant import dispatch
from lazygguf.quant.formats import FORMATS
from support import marks, pack
from support.files import Model, sizes
from support.originals import FIXTURES, projector_of

GEMMA = FIXTURES / "gemma2.gguf"


@pytest.fixture
def inspected(command):
    return lambda path: json.loads(command("inspect", "--json", path)[1])


def test_tokenize_and_back(command):
    first, second = json.loads(command("tokenize", "--json", GEMMA, "--", "a cat 🦙", "--json")[1])
    assert first["pieces"][:3] == ["<bos>", "a", "▁cat"] and len(first["ids"]) == len(
        first["pieces"]
    )
    assert command("detokenize", GEMMA, *first["ids"])[1] == "a cat 🦙\n"
    assert command("detokenize", GEMMA, "--special", *second["ids"])[1] == "<bos>--json\n"
    bare = json.loads(command("tokenize", GEMMA, "--no-special", "a cat 🦙", "--json")[1])
    assert bare[0]["ids"] == first["ids"][1:]


def test_tokens_as_text(command):
    assert command("tokenize", GEMMA, "\n")[1] == "2 tokens\n      2  '<bos>'\n      8  '\\n'\n"


def test_byte_level_tokens_are_shown_as_text(command):
    prompt, path = "a 狐\n", FIXTURES / "qwen3.gguf"
    (found,) = json.loads(command("tokenize", "--json", path, prompt)[1])
    assert found["pieces"][-4:] == ["ç", "ĭ", "Ĳ", "Ċ"] and found["lost"] == []
    assert "".join(found["texts"]) == "a <0xE7><0x8B><0x90>\n"
    assert [line.split()[1] for line in command("tokenize", path, prompt)[1].splitlines()[-2:]] == [
        "'<0x90>'",
        r"'\n'",
    ]


def test_text_that_is_lost_is_named(command):
    path = FIXTURES / "t5.gguf"
    (found,) = json.loads(command("tokenize", "--json", path, "a 狐狸 cat 狐")[1])
    assert found["lost"] == ["狐", "狸"] and "<unk>" in found["texts"]
    assert "cannot read them: 狐, 狸" in command("tokenize", path, "a 狐狸")[1]
    assert "Lost" not in command("tokenize", path, "a cat")[1] + command("tokenize", GEMMA, "狐")[1]


def test_a_diffusion_model_has_no_tokenizer_because_it_is_one(command, tmp_path):
    path = Model.of({"double_blocks.0.a": torch.ones(2)}, "flux").write(tmp_path / "m.gguf")
    assert "no tokenizer, because it is a diffusion model" in command("tokenize", path, "a")[2]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gemma4-12b"])
def test_no_type_is_given_for_a_size_that_comfyui_lacks(name, inspected):
    report = inspected(FIXTURES / f"{name}.gguf")
    assert report["uses"] == [] and "of this size" in report["notes"][0]


def test_an_id_out_of_range(command):
    status, _, errors = command("detokenize", GEMMA, 416)
    assert status == 1 and "no id 416" in errors


def test_a_terminal_gets_no_control_characters(command, tmp_path, monkeypatch):
    model = Model.fixture("gemma2")
    model.metadata["general.name"] = "\x1b]0;owned\x07"
    assert r"\x1b]0;owned\x07" in command("inspect", model.write(tmp_path / "m.gguf"))[1]
    ids = json.loads(command("tokenize", "--json", GEMMA, "\x1b[2J")[1])[0]["ids"]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command("detokenize", GEMMA, *ids)[1] == "\\x1b[2J\n"


def test_inspect_an_encoder(inspected, command, tmp_path):
    model = (
        Model.fixture("qwen2.5-vl")
        .resized(sizes(3584))
        .set(embedding_length=3584)
        .without(r"1\.ffn_down")
    )
    path = model.quantized().write(tmp_path / "m.gguf")
    tensors, report = gguf.GGUFReader(path).tensors, inspected(path)
    assert (report["family"], report["node"], report["folder"]) == (
        "Qwen2-VL",
        "CLIPLoaderGGUF",
        "models/text_encoders",
    )
    assert report["types"][0] == "qwen_image"
    assert report["parameters"] == sum(t.n_elements for t in tensors)
    assert report["bytes_by_type"] == {
        n: sum(t.n_bytes for t in tensors if t.tensor_type.name == n) for n in ("Q8_0", "F32")
    }
    assert report["tokenizer"] == {"kind": "gpt2", "split_rules": "qwen2", "tokens": 416}
    assert report["missing"] == [
        "blk.1.ffn_down.weight",
        "projector (mmproj), needed only for images",
    ]
    assert "qwen_image, longcat_image for Qwen-Image" in command("inspect", path)[1]


def test_inspect_names_the_projector(inspected, tmp_path):
    shutil.copy(projector_of("gemma3"), tmp_path / "eyes.gguf")
    assert inspected(shutil.copy(FIXTURES / "gemma3.gguf", tmp_path))["projector"] == "eyes.gguf"
    assert inspected(tmp_path / "eyes.gguf")["family"] == "Gemma 3 vision"


def test_inspect_a_diffusion_model(inspected, command, tmp_path):
    weights = {"double_blocks.0.a": torch.ones(2), "b": torch.ones(4, 32)}
    path = Model.of(weights, "flux").quantized().write(tmp_path / "m.gguf")
    report = inspected(path)
    assert "Missing:      not checked" in command("inspect", path)[1]
    assert not report["missing_is_checked"] and report["memory"] == 2 * 2 + 4 * 34
    assert (report["node"], report["folder"]) == ("UnetLoaderGGUF", "models/diffusion_models")


@pytest.mark.parametrize(
    "arguments",
    [["inspect", GEMMA], ["tokenize", GEMMA, "a"], ["--help"], ["--version"]],
    ids=lambda arguments: arguments[0],
)
def test_torch_is_not_imported(arguments, tmp_path):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", pack.__file__, *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "lazygguf.reports.report" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["encode", GEMMA, "a", "-o", "out", "--out", "other"],
        ["encode", GEMMA, "a", "-o", "out", "--c"],
        ["inspect", GEMMA, "--js"],
        ["--he", "inspect", GEMMA],
    ],
    ids=["--out", "--c", "--js", "--he"],
)
def test_an_abbreviated_option_is_refused(arguments, command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    assert stop.value.code == 2 and "unrecognized arguments: --" in capsys.readouterr().err


def test_no_command_takes_abbreviations_or_hides_an_option():
    for parser in cli.build_parsers()[1].values():
        flags = {flag for action in parser._actions for flag in action.option_strings}
        assert not parser.allow_abbrev
        assert flags <= set(parser.format_help().replace(",", " ").split())


def test_the_version_is_that_of_pyproject(command, capsys):
    project = (pack.ROOT / "pyproject.toml").read_text("utf-8")
    (version,) = re.findall(r'^version = "(.+)"$', project, re.MULTILINE)
    with pytest.raises(SystemExit) as stop:
        command("--version")
    assert (stop.value.code, capsys.readouterr().out) == (0, f"lazygguf {version}\n")


@pytest.mark.parametrize(
    ("name", "how"),
    [("ComfyUI-GGUF", ["-I", "ComfyUI-GGUF"]), ("lazygguf", ["-m", "lazygguf"])],
    ids=["a folder under any name", "a package"],
)
def test_a_copy_of_the_source_runs_as_the_command(name, how, tmp_path):
    """`-I` is as in ComfyUI's portable Python, which does not look in the current folder."""
    not_installed = shutil.ignore_patterns(".*", "tests", "docs", "*.toml", "*.egg-info")
    shutil.copytree(pack.ROOT, tmp_path / name, ignore=not_installed)
    # To tell this copy from one that is installed.
    with (tmp_path / name / "cli/__init__.py").open("a") as source:
        source.write("VERSION += ' (the copy)'")
    printed = subprocess.check_output([sys.executable, *how, "--version"], cwd=tmp_path, text=True)
    assert printed == f"lazygguf {cli.VERSION} (the copy)\n"


@pytest.mark.parametrize("kernels", marks.everyday(["torch", "llvm"], ["torch"], marks.compilers))
def test_doctor_lists_every_type_and_catches_a_wrong_one(
    kernels, command, fresh_choices, monkeypatch
):
    monkeypatch.setenv("LAZYGGUF_KERNELS", kernels)
    status, output, _ = command("doctor", "--device", "cpu")
    rows = {line.split()[0]: line.split()[3] for line in output.splitlines()[3:]}
    assert status == 0 and rows == {fmt.name: "yes" for fmt in FORMATS.values()}
    decode = dispatch.dequantize
    monkeypatch.setattr(
        dispatch,
        "dequantize",
        lambda packed, qtype, dtype: decode(packed, qtype, dtype) + (qtype.name == "Q2_K"),
    )
    status, output, _ = command("doctor", "--device", "cpu")
    wrong = [line.split()[0] for line in output.splitlines() if "NO" in line.split()]
    assert status == 1 and wrong == ["Q2_K"]
