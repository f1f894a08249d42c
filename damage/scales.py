"""Finds scales and floats that no weight can have, as ggml's `ggml_validate_row_data` does."""

from __future__ import annotations

import numpy as np
from gguf import GGMLQuantizationType as Type

from ..container import TensorInfo
from ..container.types import BLOCK_SIZES
from ..errors import brief
from ..quant.formats import FORMATS
from ..quant.formats.fields import Struct, half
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


def _largest_scale(struct: Struct, data: np.ndarray) -> float:
    """Return the largest magnitude of the blocks' scales, or infinity if one is not finite."""
    first, *others = map(struct.offset, struct.scales)
    if list(struct.scales.values()) == [half, half] and others == [first + 2]:
        # Gathering two neighbours as one word halves the time.
        words = data.reshape(-1, struct.dtype.itemsize)[:, first : first + 4].view(np.uint32)
        return half.largest(words.copy())
    blocks = data.view(struct.dtype)
    return max(field.largest(blocks[name]) for name, field in struct.scales.items())


def judge_values(info: TensorInfo, data: np.ndarray) -> Finding | None:
    """Look for impossible scales or floats in `data`, some whole blocks of the tensor."""
    name, fmt = brief(info.name), FORMATS.get(info.qtype)
    if info.qtype in _INFINITY_BITS and _has_bad_floats(info, data):
        return Finding(info.path, f"{name} has values that are NaN or infinite", True)
    if fmt is None or fmt.struct is None:
        return None
    largest = _largest_scale(fmt.struct, data)
    if largest == np.inf:
        return Finding(info.path, f"{name} has scales that are NaN or infinite", True)
    if largest > HUGE_SCALE:
        return Finding(info.path, f"{name} has scales above {HUGE_SCALE:.0f}", False)
    return None
