"""The fields of each block format: the `block_*` structs of ggml's `ggml-common.h`.

These are the only place that says where a field lies. Where ggml keeps two things in one array,
they are two fields here.
"""

from __future__ import annotations

import numpy as np

half = np.dtype("<f2")


def u8(count: int) -> np.dtype:
    return np.dtype(("u1", (count,)))


def u16(count: int) -> np.dtype:
    return np.dtype(("<u2", (count,)))


def u32(count: int) -> np.dtype:
    return np.dtype(("<u4", (count,)))


class Struct:
    """Fields in order, with no padding. Each is an attribute that gives its offset in bytes.

    `dtype` is the same struct for NumPy, so `data.view(Q4_0.dtype)["d"]` reads or writes scales.
    """

    def __init__(self, **fields: np.dtype) -> None:
        self.fields = fields
        self.dtype = np.dtype(list(fields.items()))

    def __getattr__(self, name: str) -> int:
        if name.startswith("_") or name not in self.fields:
            raise AttributeError(name)
        assert self.dtype.fields is not None
        return self.dtype.fields[name][1]


# `d` is the scale, `m` and `dmin` set the minimum, and `qs` holds the quants. Where a quant is
# split, `ql` has its low bits, and `qh` or `hmask` its high bits.
Q1_0 = Struct(d=half, qs=u8(16))
Q2_0 = Struct(d=half, qs=u8(16))
Q4_0 = Struct(d=half, qs=u8(16))
Q4_1 = Struct(d=half, m=half, qs=u8(16))
Q5_0 = Struct(d=half, qh=u8(4), qs=u8(16))
Q5_1 = Struct(d=half, m=half, qh=u8(4), qs=u8(16))
Q8_0 = Struct(d=half, qs=u8(32))

# A K-quant has 256 weights. `scales` has a small integer for each run of 16 or 32, times `d`.
Q2_K = Struct(scales=u8(16), qs=u8(64), d=half, dmin=half)
Q3_K = Struct(hmask=u8(32), qs=u8(64), scales_l=u8(8), scales_h=u8(4), d=half)
Q4_K = Struct(d=half, dmin=half, scales=u8(12), qs=u8(128))
Q5_K = Struct(d=half, dmin=half, scales=u8(12), qh=u8(32), qs=u8(128))
Q6_K = Struct(ql=u8(128), qh=u8(64), scales=u8(16), d=half)

TQ1_0 = Struct(qs=u8(48), qh=u8(4), d=half)
TQ2_0 = Struct(qs=u8(64), d=half)

# The scales of these two are 8-bit floats: E8M0 and UE4M3.
MXFP4 = Struct(e=u8(1), qs=u8(16))
NVFP4 = Struct(d=u8(4), qs=u8(32))

# The quants of an IQ type are indices into a codebook.
IQ1_S = Struct(d=half, qs=u8(32), qh=u16(8))
IQ1_M = Struct(qs=u8(32), qh=u8(16), scales=u16(4))
IQ2_XXS = Struct(d=half, qs=u32(16))
IQ2_XS = Struct(d=half, qs=u16(32), scales=u8(8))
IQ2_S = Struct(d=half, qs=u8(32), signs=u8(32), qh=u8(8), scales=u8(8))
IQ3_XXS = Struct(d=half, qs=u8(64), scales_and_signs=u32(8))
IQ3_S = Struct(d=half, qs=u8(64), qh=u8(8), signs=u8(32), scales=u8(4))
IQ4_NL = Struct(d=half, qs=u8(16))
IQ4_XS = Struct(d=half, scales_h=u8(2), scales_l=u8(4), qs=u8(128))
