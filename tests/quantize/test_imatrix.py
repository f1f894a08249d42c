"""Importance matrices in llama-imatrix's two layouts. test_with_llama_cpp.py has its own files."""

import struct

import numpy as np
import pytest
import torch

from lazygguf.errors import GGUFError
from lazygguf.quantize.imatrix import read_imatrix
from lazygguf.quantize.model import Weight
from support.files import Model
from support.originals import FIXTURES
from support.sources import read_back

UP, EXPERTS = "blk.0.ffn_up.weight", "blk.0.ffn_up_exps.weight"
WEIGHTS = {UP: Weight.of(torch.ones(6, 4)), EXPERTS: Weight.of(torch.ones(2, 6, 4))}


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
def test_each_column_gets_its_value_and_experts_their_sum(name, tmp_path, caplog):
    entries = {UP: [1, 2, 3, 4], EXPERTS: [[1, 2, 3, 4], [10, 20, 30, 40]], "other": [1]}
    found = read_imatrix(write(entries, tmp_path / name), WEIGHTS)
    assert {k: v.tolist() for k, v in found.items()} == {
        UP: [1, 2, 3, 4],
        EXPERTS: [11, 22, 33, 44],
    }
    assert not caplog.text
    read_imatrix(write({UP: entries[UP]}, tmp_path / f"fewer-{name}"), WEIGHTS)
    assert f"has no values for {EXPERTS}" in caplog.text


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
        read_imatrix(write(entries, tmp_path / "imatrix.dat"), WEIGHTS)


def test_quantize_spares_the_important_columns(quantized, tmp_path):
    source = FIXTURES / "qwen3.gguf"
    imatrix = write({UP: [1000] * 2 + [1] * 30}, tmp_path / "imatrix.dat")
    plain, weighted = (
        (read_back(quantized(source, "Q4_0", *options))[1][UP][1] - read_back(source)[1][UP][1])
        for options in ([], ["--imatrix", imatrix])
    )
    assert weighted[:, :2].norm() < 0.8 * plain[:, :2].norm()
