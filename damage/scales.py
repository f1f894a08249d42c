"""Finds scales and floats that no weight can have, as ggml's `ggml_validate_row_data` does."""

from __future__ import annotations

import numpy as np
from gguf import GGMLQuantizationType as Type

from ..container import TensorInfo
from ..container.types import BLOCK_SIZES
from ..errors import brief
from ..quant import blocks
from ..quant.formats import FORMATS
from .finding import Finding

# Without its sign, a float's bit pattern grows with its size. Above infinity come the NaNs.
_INFINITY_BITS: dict[int, int] = {Type.F16: 0x7C00, Type.BF16: 0x7F80, Type.F32: 0x7F80_0000}

# T5's embeddings reach about 800, and are the largest weights known. This scale is far beyond what
# they need in any type, and a sixth of all random bit patterns exceed it.
HUGE_SCALE = 2048.0


def _has_bad_floats(info: TensorInfo, data: np.ndarray) -> bool:
    # Limits and masks may be infinite on purpose.
    first_bad = _INFINITY_BITS[info.qtype] + (not info.name.endswith(("weight", "bias")))
    size = BLOCK_SIZES[info.qtype][1]
    # As signed integers the positive floats come last, and as unsigned ones the negative do.
    positive, negative = int(data.view(f"<i{size}").max()), int(data.view(f"<u{size}").max())
    return positive >= first_bad or negative - (1 << 8 * size - 1) >= first_bad


def _largest_half(bits: np.ndarray) -> float:
    largest = float((bits & 0x7FFF).max().view(np.float16))
    return np.inf if np.isnan(largest) else largest


def _largest_scale(qtype: int, struct: blocks.Struct, data: np.ndarray) -> float:
    """Infinity if one is not a number. Every byte is a valid scale of NVFP4."""
    fields = data.view(struct.dtype)
    if qtype == Type.MXFP4:
        exponent = int(fields["e"].max())
        return np.inf if exponent == 255 else 2.0 ** (exponent - 127)
    if qtype == Type.IQ1_M:  # Its scale is spread over the top bits of four words.
        nibbles = fields["scales"] >> 12 << np.array([0, 4, 8, 12], np.uint16)
        return _largest_half(np.bitwise_or.reduce(nibbles, axis=1))
    halves = [name for name, dtype in struct.fields.items() if dtype == blocks.half]
    if not halves:
        return 0.0
    # Two scales are always neighbours. Gathering them as one word halves the time.
    start, size = getattr(struct, halves[0]), 2 * len(halves)
    words = data.reshape(len(fields), -1)[:, start : start + size].view(f"<u{size}")
    return _largest_half(words.copy().view(np.uint16))


def judge_values(info: TensorInfo, data: np.ndarray) -> Finding | None:
    """`data` is the bytes of some whole blocks of the tensor."""
    name, fmt = brief(info.name), FORMATS.get(info.qtype)
    if info.qtype in _INFINITY_BITS and _has_bad_floats(info, data):
        return Finding(info.path, f"{name} has values that are NaN or infinite", True)
    if fmt is None or fmt.struct is None:
        return None
    largest = _largest_scale(fmt.qtype, fmt.struct, data)
    if largest == np.inf:
        return Finding(info.path, f"{name} has scales that are NaN or infinite", True)
    if largest > HUGE_SCALE:
        return Finding(info.path, f"{name} has scales above {HUGE_SCALE:.0f}", False)
    return None
