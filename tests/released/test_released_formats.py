"""What releases wrote still opens, and what they documented of each format is still written."""

import hashlib
import json
import shutil

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from lazygguf import dequant, loader, ops
from lazygguf.errors import GGUFError
from lazygguf.quantize.imatrix import read_imatrix
from lazygguf.quantize.sources import open_model
from support.files import Model, assert_same, error
from support.folders import contents, encodings_in, index_of, shards_in
from support.originals import FIXTURES, comfy_weights

GEMMA, STORED = FIXTURES / "gemma2.gguf", FIXTURES / "released"

# The shape of each pickled weight, and the start of the SHA-256 of its values in 0.1.0.
PICKLED = {
    "row groups": ((64, 32), "db861da3d2e67a13"),
    "parameter": ((96, 32), "27b73d34d86bea36"),
    "column groups": ((32, 96), "6eb28878fba23a74"),
    "parts": ((3, 128, 32), "f43114c054862129"),
    "Q4_K": ((8, 256), "dad5838459489c92"),
}


def test_encode_writes_what_format_version_1_held(command, tmp_path):
    """The stored file is the output of this same command at `3dfca1d`."""
    stored, output = STORED / "encoding-1.safetensors", tmp_path / "out.safetensors"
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


@pytest.fixture
def encode_to(command, tmp_path):
    """Run the command that made shards-1."""
    (tmp_path / "prompts.txt").write_text("a red fox\ncafé 猫", "utf-8")
    options = ["--prompt-file", tmp_path / "prompts.txt", "--device", "cpu", "--output-dir"]
    return lambda folder: command("encode", GEMMA, *options, folder)


def test_a_folder_of_format_version_1_is_taken_up(encode_to, tmp_path):
    folder = shutil.copytree(STORED / "shards-1", tmp_path / "out")
    assert "0 encoded, 2 already there" in encode_to(folder)[1]
    assert contents(folder) == contents(STORED / "shards-1")


def test_encode_writes_what_a_folder_of_format_version_1_held(encode_to, tmp_path):
    ours, stored = tmp_path / "out", STORED / "shards-1"
    assert encode_to(ours)[0] == 0
    assert contents(ours).keys() == contents(stored).keys() and index_of(ours) == index_of(stored)
    assert json.loads(contents(ours)["settings.json"]) == json.loads(
        contents(stored)["settings.json"]
    )
    with safe_open(*shards_in(ours), "pt") as new, safe_open(*shards_in(stored), "pt") as old:
        written, released = (json.loads(each.metadata()["lazygguf.shards"]) for each in (new, old))
        assert (
            new.metadata().keys() == old.metadata().keys() and written.items() >= released.items()
        )
    for prompt, released in encodings_in(stored).items():
        found = encodings_in(ours)[prompt]
        assert {k: v.dtype for k, v in found.items()} == {k: v.dtype for k, v in released.items()}
        assert torch.equal(found["input_ids"], released["input_ids"])
        assert error(found["hidden_states"], released["hidden_states"]) < 1e-5


def test_a_captions_file_of_format_version_1_is_taken_up_and_still_written(command, tmp_path):
    (tmp_path / "fox.txt").write_text("a red fox")
    path = shutil.copy(STORED / "caption-1.safetensors", tmp_path / "fox.safetensors")
    options = ("-f", tmp_path, "--output-dir", tmp_path, "--per-caption", "--device", "cpu")
    assert "0 encoded, 1 already there" in command("encode", GEMMA, *options)[1]
    path.unlink()
    assert command("encode", GEMMA, *options)[0] == 0
    found, released = load_file(path), load_file(STORED / "caption-1.safetensors")
    assert found.keys() == released.keys() and torch.equal(
        found["input_ids"], released["input_ids"]
    )
    assert error(found["hidden_states"], released["hidden_states"]) < 1e-5


def test_an_encoder_that_quantize_wrote_loads(command):
    path = STORED / "llama-Q8_0.gguf"
    weights, original = loader.gguf_clip_loader(path), comfy_weights("llama")
    assert weights.keys() == original.keys()
    for key, weight in weights.items():  # Q8_0 loses about half a percent.
        assert error(dequant.dequantize_tensor(weight, torch.float32), original[key]) < 0.01
    assert command("verify", path)[0] == 0
    tokens = command("tokenize", FIXTURES / "llama.gguf", "a cat")[1]
    assert command("tokenize", path, "a cat") == (0, tokens, "")


def test_a_diffusion_model_that_quantize_wrote_loads():
    path = STORED / "flux-Q4_K_M.gguf"
    weights, extra = loader.gguf_sd_loader(path)
    assert_same(weights, Model.read(path).dense())
    assert weights["conv.weight"].shape == (2, 2, 1, 2, 2)
    assert (extra["arch_str"], extra["metadata"]["config"]) == ("flux", '{"a": 1}')


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_weight_loads_packed(name, tmp_path):
    weight = torch.load(STORED / "packed-tensors.pt", weights_only=False)[name]
    assert isinstance(weight, ops.GGMLTensor) and dequant.is_quantized(weight)
    assert isinstance(weight, torch.nn.Parameter) == (name == "parameter")
    assert weight.tensor_type == gguf.GGMLQuantizationType["Q4_K" if name == "Q4_K" else "Q8_0"]
    torch.save(weight, tmp_path / "again.pt")
    for each in (weight, weight.clone(), torch.load(tmp_path / "again.pt", weights_only=False)):
        dense = dequant.dequantize_tensor(each, torch.float32).contiguous()
        assert (dense.shape, hashlib.sha256(dense.numpy()).hexdigest()[:16]) == PICKLED[name]
    if dense.ndim == 2:
        x = torch.ones(1, dense.shape[1])
        assert error(torch.nn.functional.linear(x, weight), x @ dense.T) < 1e-5


def test_an_imatrix_of_format_version_1_is_read_and_a_later_one_refused(tmp_path):
    imatrix, source = (
        STORED / "imatrix-1.gguf",
        open_model(STORED / "flux-Q4_K_M.gguf", to_compare=True),
    )
    ((name, found),) = read_imatrix(imatrix, source).items()
    stored = Model.read(imatrix)
    assert torch.equal(found.squares, torch.tensor(stored.tensors[f"{name}.in_sum2"][0]))
    assert torch.equal(found.directions, torch.tensor(stored.tensors[f"{name}.in_directions"]))
    stored.metadata["lazygguf.imatrix"] = 2
    with pytest.raises(GGUFError, match="Update lazygguf"):
        read_imatrix(stored.write(tmp_path / "later.gguf"), source)
