"""The formats whose quants are 4-bit floats, and whose scales are 8-bit floats."""

from __future__ import annotations

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from .fields import ScaleField, u8
from .reader import Block, BlockValues, Codebook, Reader, unpack
from .registry import block_format

_BYTES = np.arange(256, dtype=np.uint8)

# To be integers, the values are doubled. So the scales are halved.
FP4_VALUES = Codebook("fp4", lambda: np.array(quants.MXFP4.kvalues, np.int8)[:, None])
E8M0_VALUES = Codebook("e8m0", lambda: quants.MXFP4.e8m0_to_fp32_half(_BYTES)[:, None])
UE4M3_VALUES = Codebook(
    "ue4m3", lambda: quants.NVFP4.ue4m3_to_fp32(_BYTES).astype(np.float32)[:, None]
)


class E8M0(ScaleField):
    """One power of two, as its exponent plus 127. 255 is NaN."""

    def __init__(self) -> None:
        super().__init__("u1", 1)

    def largest(self, stored: np.ndarray) -> float:
        exponent = int(stored.max())
        return np.inf if exponent == 255 else 2.0 ** (exponent - 127)

    def store(self, stored: np.ndarray, scales: np.ndarray) -> None:
        stored[:] = np.frexp(scales)[1] + 126


class UE4M3(ScaleField):
    """Floats with no sign, four bits of exponent and three of mantissa."""

    def __init__(self, count: int) -> None:
        super().__init__("u1", count)

    def largest(self, stored: np.ndarray) -> float:
        return 480.0  # ggml reads every byte as a number, and none as a larger one.

    def store(self, stored: np.ndarray, scales: np.ndarray) -> None:
        stored[:] = quants.NVFP4.fp32_to_ue4m3(np.abs(scales))


@block_format(Type.MXFP4, e=E8M0(), qs=u8(16))
def mxfp4(r: Reader, x: Block) -> BlockValues:
    return BlockValues(r.lookup(FP4_VALUES, unpack(r, x.qs, 4, 16)), r.lookup(E8M0_VALUES, x.e))


@block_format(Type.NVFP4, d=UE4M3(4), qs=u8(32))
def nvfp4(r: Reader, x: Block) -> BlockValues:
    return BlockValues(r.lookup(FP4_VALUES, unpack(r, x.qs, 4, 8)), r.lookup(UE4M3_VALUES, x.d))
