"""Importance matrices in each layout. test_with_llama_cpp.py has llama-imatrix's own files."""

import struct

import numpy as np
import pytest
import torch

from lazygguf.errors import GGUFError
from lazygguf.families.detect import FileKind
from lazygguf.quantize import model
from lazygguf.quantize.imatrix import read_imatrix, write_imatrix
from lazygguf.quantize.importance import with_inputs
from lazygguf.quantize.sources import open_model
from support.files import Model
from support.originals import FIXTURES, seeded
from support.sources import read_back

UP, EXPERTS = "blk.0.ffn_up.weight", "blk.0.ffn_up_exps.weight"
WEIGHTS = {UP: model.Weight.of(torch.ones(6, 4)), EXPERTS: model.Weight.of(torch.ones(2, 6, 4))}
MODEL = model.Model("m", FileKind.ENCODER, {}, WEIGHTS)


def write(entries, path):
    entries = {name: np.float32(values) for name, values in entries.items()}
    if path.suffix == ".gguf":
        return Model(None, {}, {f"{name}.in_sum2": v for name, v in entries.items()}).write(path)
    data = struct.pack("<I", len(entries))
    for name, values in entries.items():
        data += struct.pack(f"<I{len(name)}sII", len(name), name.encode(), 7, values.size)
        data += values.tobytes()
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.dat"])
def test_each_column_gets_its_value_and_experts_their_sum(name, tmp_path):
    entries = {UP: [1, 2, 3, 4], EXPERTS: [[1, 2, 3, 4], [10, 20, 30, 40]], "other": [1]}
    found = read_imatrix(write(entries, tmp_path / name), MODEL)
    assert {k: v.squares.tolist() for k, v in found.items()} == {
        UP: [1, 2, 3, 4],
        EXPERTS: [11, 22, 33, 44],
    }


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({UP: [1, 2, 3]}, "it has 3 values for"),
        ({UP: [1, 2, 3, -4]}, "are not valid"),
        ({UP: [1, 2, 3, np.inf]}, "are not valid"),
        ({"other": [1]}, "none of the model's tensors"),
        ({UP: []}, "not an importance matrix"),
    ],
)
def test_values_that_do_not_fit(entries, message, tmp_path):
    with pytest.raises(GGUFError, match=message):
        read_imatrix(write(entries, tmp_path / "imatrix.dat"), MODEL)


def test_quantize_spares_the_important_columns(quantized, tmp_path, caplog):
    source = FIXTURES / "qwen3.gguf"
    imatrix = write({UP: [1000] * 2 + [1] * 30}, tmp_path / "imatrix.dat")
    plain, weighted = (
        (read_back(quantized(source, "Q4_0", *options))[1][UP][1] - read_back(source)[1][UP][1])
        for options in ([], ["--imatrix", imatrix])
    )
    assert weighted[:, :2].norm() < 0.8 * plain[:, :2].norm()
    assert "has no values for blk.0." in caplog.text


def test_stable_diffusion_cpp_has_several_models_in_one_file(tmp_path):
    """Its `.dat` file has ComfyUI's keys under prefixes, and a count of calls at its end."""
    key = "encoder.block.0.layer.0.SelfAttention.q.weight"
    entries = {
        f"model.diffusion_model.{UP}": [1, 2, 3, 4],
        f"text_encoders.byt5.transformer.{key}": [1] * 8,
        f"text_encoders.t5xxl.transformer.{key}": [2] * 32,
    }
    path = write(entries, tmp_path / "imatrix.dat")
    path.write_bytes(path.read_bytes() + struct.pack("<i", 20))
    for source, expected in (
        (MODEL, {UP: [1, 2, 3, 4]}),
        (open_model(FIXTURES / "t5.gguf"), {"enc.blk.0.attn_q.weight": [2] * 32}),
    ):
        assert {k: v.squares.tolist() for k, v in read_imatrix(path, source).items()} == expected


def test_two_models_that_fit_alike_are_refused(tmp_path):
    entries = {f"model.{name}.{UP}": [1] * 4 for name in ("diffusion_model", "high_noise")}
    with pytest.raises(GGUFError, match="several models like this one"):
        read_imatrix(write(entries, tmp_path / "imatrix.dat"), MODEL)


def test_ours_is_read_back_and_is_no_model(command, refusal, tmp_path):
    x, path = seeded("x", (9, 4)), tmp_path / "imatrix.gguf"
    gathered = with_inputs(None, x)
    write_imatrix(str(path), {UP: gathered}, 3)
    tensors = read_back(path)[1]
    torch.testing.assert_close(tensors[f"{UP}.in_sum2"][1][0], x.square().sum(0))
    assert tensors[f"{UP}.counts"][1].item() == 9
    assert torch.equal(read_imatrix(path, MODEL)[UP].directions, gathered.directions)
    assert "--imatrix" in command("inspect", path)[1] and "(imatrix)" in refusal(path)
    damaged = Model.read(path)
    damaged.tensors[f"{UP}.in_directions"] = np.ones((2, 5), np.float32)
    with pytest.raises(GGUFError, match="are not valid"):
        read_imatrix(damaged.write(tmp_path / "damaged.gguf"), MODEL)
