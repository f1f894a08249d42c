"""The named fields lie where gguf-py's quantizer puts them."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from lazygguf.quant import blocks
from lazygguf.quant.formats import FORMATS


@pytest.mark.parametrize("fmt", [f for f in FORMATS.values() if f.struct], ids=lambda f: f.name)
def test_the_fields_fill_ggmls_block(fmt):
    assert fmt.struct is getattr(blocks, fmt.name)
    assert fmt.struct.dtype.itemsize == gguf.GGML_QUANT_SIZES[fmt.qtype][1]


def test_a_block_can_be_written_by_its_fields():
    values = np.arange(32, dtype=np.float32)[None] / 2 + 3
    block = np.zeros(1, blocks.Q5_1.dtype)
    block["d"], block["m"] = 0.5, 3
    block["qh"], block["qs"] = (0, 0, 255, 255), 17 * np.arange(16)
    assert block.tobytes() == gguf.quantize(values, Type.Q5_1).tobytes()
