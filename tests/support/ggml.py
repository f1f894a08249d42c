"""What packed bytes stand for, by gguf-py where it knows the type.

For Q1_0 and Q2_0 it does not. `tests/quant/formats/test_formats.py` checks these against ggml's C.
"""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from lazygguf.container.types import NewerType

# The bits of a quant, and what each of its values multiplies the block's scale by.
BEYOND_GGUF_PY = {Type.Q1_0: (1, [-1, 1]), NewerType.Q2_0: (2, [-1, 0, 1, 2])}


def reference_values(packed, qtype):
    if qtype not in BEYOND_GGUF_PY:
        return gguf.dequantize(packed, qtype)
    (bits, levels), blocks = BEYOND_GGUF_PY[qtype], packed.reshape(-1, 18)
    digits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").reshape(len(blocks), -1, bits)
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    values = np.float32(levels)[digits @ (1 << np.arange(bits))] * scales
    return values.reshape(*packed.shape[:-1], -1)
