"""The registered formats: which there are, where their fields lie, and their random samples."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from fixtures.ggml import RECORDED
from lazygguf.loader import gguf_sd_loader
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from support.ggml import BEYOND_GGUF_PY, reference_values


def test_every_type_that_gguf_py_dequantizes_is_read_and_two_newer():
    assert set(FORMATS) >= {Type.F16, *gguf.quants._type_traits}
    assert {fmt.name for fmt in FORMATS.values()} >= {"Q1_0", "Q2_0"}


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)
def test_random_rows_are_finite_and_of_a_weights_usual_size(fmt):
    weights = reference_values(random_rows(fmt.qtype, 64, 1024, seed=5), fmt.qtype)
    assert np.isfinite(weights).all() and 0.015 < weights.std() < 0.025


@pytest.mark.parametrize("fmt", [f for f in FORMATS.values() if f.struct], ids=lambda f: f.name)
def test_the_fields_fill_ggmls_block(fmt):
    assert fmt.struct.dtype.itemsize == fmt.nbytes


def test_a_block_can_be_written_by_its_fields():
    values = np.arange(32, dtype=np.float32)[None] / 2 + 3
    block = np.zeros(1, FORMATS[Type.Q5_1].struct.dtype)
    block["d"], block["m"] = 0.5, 3
    block["qh"], block["qs"] = (0, 0, 255, 255), 17 * np.arange(16)
    assert block.tobytes() == gguf.quantize(values, Type.Q5_1).tobytes()


@pytest.mark.parametrize("qtype", BEYOND_GGUF_PY, ids=lambda qtype: qtype.name)
def test_the_newest_types_equal_ggmls_c(qtype, tmp_path):
    recorded = np.load(RECORDED)
    finite = np.isfinite(recorded[qtype.name]).all(axis=1)
    blocks, expected = recorded["blocks"][finite], recorded[qtype.name][finite]
    assert len(blocks) > 80 and reference_values(blocks, qtype).tobytes() == expected.tobytes()
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "flux")
    writer.add_tensor_info("w", expected.shape, expected.dtype, blocks.nbytes, qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_tensor_data(blocks)
    writer.close()
    weight = gguf_sd_loader(tmp_path / "m.gguf")[0]["w"]
    assert weight.tensor_type.name == qtype.name
    assert weight.dequantize().numpy().tobytes() == expected.tobytes()
