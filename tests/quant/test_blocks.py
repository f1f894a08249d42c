"""The named fields lie where gguf-py's quantizer puts them."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from fixtures.ggml import RECORDED
from lazygguf.loader import gguf_sd_loader
from lazygguf.quant import blocks
from lazygguf.quant.formats import FORMATS
from support.ggml import BEYOND_GGUF_PY, reference_values


@pytest.mark.parametrize("fmt", [f for f in FORMATS.values() if f.struct], ids=lambda f: f.name)
def test_the_fields_fill_ggmls_block(fmt):
    assert fmt.struct is getattr(blocks, fmt.name)
    assert fmt.struct.dtype.itemsize == fmt.nbytes


def test_a_block_can_be_written_by_its_fields():
    values = np.arange(32, dtype=np.float32)[None] / 2 + 3
    block = np.zeros(1, blocks.Q5_1.dtype)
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
