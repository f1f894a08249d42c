"""Random valid blocks, for self-checks, tests and benchmarks."""

from __future__ import annotations

import numpy as np
from gguf import GGMLQuantizationType as Type

from ..container.types import BLOCK_SIZES, NewerType, QuantType
from .blocks import half
from .formats import FORMATS

# About how large the integers are that each type's float16 scales multiply.
_TYPICAL_QUANT = {
    Type.Q1_0: 1,
    NewerType.Q2_0: 1,
    Type.Q4_0: 5,
    Type.Q4_1: 9,
    Type.Q5_0: 9,
    Type.Q5_1: 18,
    Type.Q8_0: 74,
    Type.Q2_K: 18,
    Type.Q3_K: 43,
    Type.Q4_K: 320,
    Type.Q5_K: 660,
    Type.Q6_K: 1370,
    Type.TQ1_0: 1,
    Type.TQ2_0: 1,
    Type.IQ1_S: 7,
    Type.IQ1_M: 7,
    Type.IQ2_XXS: 50,
    Type.IQ2_XS: 55,
    Type.IQ2_S: 55,
    Type.IQ3_XXS: 150,
    Type.IQ3_S: 140,
    Type.IQ4_NL: 68,
    Type.IQ4_XS: 1260,
}


def random_rows(qtype: QuantType, rows: int, width: int, seed: int = 0) -> np.ndarray:
    """[rows, bytes] that dequantize to finite weights with a spread of roughly 0.02."""
    rng = np.random.default_rng(seed)
    size, nbytes = BLOCK_SIZES[qtype]
    count = rows * width // size
    if size == 1:
        values = rng.standard_normal((rows, width), np.float32) * np.float32(0.02)
        if qtype == Type.BF16:
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return values.astype(np.float16 if qtype == Type.F16 else np.float32).view(np.uint8)
    data = rng.integers(0, 256, (count, nbytes), np.uint8)
    struct = FORMATS[qtype].struct
    assert struct is not None
    blocks = data.view(struct.dtype)[:, 0]

    def random_scales() -> np.ndarray:
        return (rng.uniform(-0.035, 0.035, count) / _TYPICAL_QUANT[qtype]).astype(half)

    for name, dtype in struct.fields.items():
        if dtype == half:
            blocks[name] = random_scales()
    if qtype == Type.MXFP4:
        blocks["e"] = 118 + blocks["e"] % 4
    elif qtype == Type.NVFP4:
        blocks["d"] %= 12
    elif qtype == Type.IQ1_M:  # Its scale is spread over the top bits of four words.
        nibbles = random_scales().view(np.uint16)[:, None] >> np.array([0, 4, 8, 12]) & 15
        blocks["scales"] = blocks["scales"] & 0x0FFF | nibbles << 12
    return data.reshape(rows, width // size * nbytes)
