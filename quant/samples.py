"""Random valid blocks, for self-checks, tests and benchmarks."""

from __future__ import annotations

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

# Where each float16 scale stands, and about how large the integers that it multiplies are.
_SCALES: dict[Type, tuple[tuple[int, ...], float]] = {
    Type.Q4_0: ((0,), 5),
    Type.Q4_1: ((0, 2), 9),
    Type.Q5_0: ((0,), 9),
    Type.Q5_1: ((0, 2), 18),
    Type.Q8_0: ((0,), 74),
    Type.Q2_K: ((80, 82), 18),
    Type.Q3_K: ((108,), 43),
    Type.Q4_K: ((0, 2), 320),
    Type.Q5_K: ((0, 2), 660),
    Type.Q6_K: ((208,), 1370),
    Type.TQ1_0: ((52,), 1),
    Type.TQ2_0: ((64,), 1),
    Type.IQ1_S: ((0,), 7),
    Type.IQ2_XXS: ((0,), 50),
    Type.IQ2_XS: ((0,), 55),
    Type.IQ2_S: ((0,), 55),
    Type.IQ3_XXS: ((0,), 150),
    Type.IQ3_S: ((0,), 140),
    Type.IQ4_NL: ((0,), 68),
    Type.IQ4_XS: ((0,), 1260),
}


def random_rows(qtype: Type, rows: int, width: int, seed: int = 0) -> np.ndarray:
    """[rows, bytes] that dequantize to finite weights with a spread of roughly 0.02."""
    rng = np.random.default_rng(seed)
    size, nbytes = GGML_QUANT_SIZES[qtype]
    count = rows * width // size
    if size == 1:
        values = rng.standard_normal((rows, width), np.float32) * np.float32(0.02)
        if qtype == Type.BF16:
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return values.astype(np.float16 if qtype == Type.F16 else np.float32).view(np.uint8)
    blocks = rng.integers(0, 256, (count, nbytes), np.uint8)

    def halves(typical: float) -> np.ndarray:
        return (rng.uniform(-0.035, 0.035, (count, 1)) / typical).astype(np.float16)

    if qtype == Type.MXFP4:
        blocks[:, 0] = 118 + blocks[:, 0] % 4
    elif qtype == Type.NVFP4:
        blocks[:, :4] %= 12
    elif qtype == Type.IQ1_M:  # Its scale is spread over the top bits of four words.
        nibbles = halves(7).view(np.uint16) >> np.array([0, 4, 8, 12]) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        places, typical = _SCALES[qtype]
        for at in places:
            blocks[:, at : at + 2] = halves(typical).view(np.uint8)
    return blocks.reshape(rows, width // size * nbytes)
