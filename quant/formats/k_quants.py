"""The K-quants, whose blocks have 256 weights.

`scales` has a small integer for each run of 16 or 32 weights, which `d` multiplies.
"""

from __future__ import annotations

from gguf import GGMLQuantizationType as Type

from .fields import half, u8
from .reader import Block, BlockValues, Reader, Vector, unpack
from .registry import block_format


@block_format(Type.Q2_K, scales=u8(16), qs=u8(64), d=half, dmin=half)
def q2_k(r: Reader, x: Block) -> BlockValues:
    both = x.scales
    scales, mins = x.d * r.to_float(both & 15), x.dmin * r.to_float(both >> 4 & 15)
    return BlockValues(unpack(r, x.qs, 2, 32), scales, -mins)


@block_format(Type.Q3_K, hmask=u8(32), qs=u8(64), scales_l=u8(8), scales_h=u8(4), d=half)
def q3_k(r: Reader, x: Block) -> BlockValues:
    q = unpack(r, x.qs, 2, 32) | unpack(r, x.hmask, 1, 32) << 2
    scales = unpack(r, x.scales_l, 4, 8) | unpack(r, x.scales_h, 2, 4) << 4
    return BlockValues(q - 4, x.d * r.to_float(scales - 32))


def _with_k_scales(r: Reader, x: Block, q: Vector) -> BlockValues:
    """Give `q` its eight 6-bit scales and eight 6-bit minimums, as ggml's `get_scale_min_k4` does.

    Bytes 0-3 of `scales` hold the first four scales and bytes 4-7 the first four minimums. The
    other four of each have their low half in bytes 8-11 and their top bits above the first four.
    """
    early = x.scales[..., :8] & 63
    late = unpack(r, x.scales[..., 8:], 4, 4) | x.scales[..., :8] >> 2 & 48
    scales, mins = r.join(early[..., :4], late[..., :4]), r.join(early[..., 4:], late[..., 4:])
    return BlockValues(q, x.d * r.to_float(scales), -(x.dmin * r.to_float(mins)))


@block_format(Type.Q4_K, d=half, dmin=half, scales=u8(12), qs=u8(128))
def q4_k(r: Reader, x: Block) -> BlockValues:
    return _with_k_scales(r, x, unpack(r, x.qs, 4, 32))


@block_format(Type.Q5_K, d=half, dmin=half, scales=u8(12), qh=u8(32), qs=u8(128))
def q5_k(r: Reader, x: Block) -> BlockValues:
    return _with_k_scales(r, x, unpack(r, x.qs, 4, 32) | unpack(r, x.qh, 1, 32) << 4)


@block_format(Type.Q6_K, ql=u8(128), qh=u8(64), scales=u8(16), d=half)
def q6_k(r: Reader, x: Block) -> BlockValues:
    q = unpack(r, x.ql, 4, 64) | unpack(r, x.qh, 2, 32) << 4
    return BlockValues(q - 32, x.d * r.to_float(x.scales))
