"""ggml's block formats in Triton. It needs its own copy of `formats.py`, one weight at a time.

Each function gives weight `16 * g + j` of the block at `p` in float32. Scales depend on the group
`g` alone, so they are loaded once per 16 weights. `t` and `u` point at the format's codebooks.
"""

from typing import Any

import triton
import triton.language as tl
from gguf import GGMLQuantizationType as Type
from triton.language import tensor

from ...container.types import NewerType

# Kernels name the offsets through their module, because Triton refuses most other globals.
from .. import blocks


@triton.jit
def _u8(p: tensor) -> tensor:
    return tl.load(p).to(tl.int32)


@triton.jit
def _i8(p: tensor) -> tensor:
    return tl.load(p).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _u16(p: tensor) -> tensor:
    return tl.load(p.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def _u32(p: tensor) -> tensor:  # Blocks are aligned to two bytes only.
    return _u16(p) | _u16(p + 2) << 16


@triton.jit
def _half(p: tensor) -> tensor:
    return tl.load(p.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _bit_field(p: tensor, i: tensor, width: tl.constexpr, span: tl.constexpr) -> tensor:
    """Field `i`, where each run of `span` bytes gives its low fields first."""
    per_byte: tl.constexpr = 8 // width
    byte = _u8(p + i // (span * per_byte) * span + i % span)
    return byte >> (i // span % per_byte * width) & ((1 << width) - 1)


@triton.jit
def _weight_bits(
    p: tensor, g: tensor, j: tensor, width: tl.constexpr, span: tl.constexpr
) -> tensor:
    """As `_bit_field`, for one field per weight, where a run is whole groups."""
    per_byte: tl.constexpr = 8 // width
    groups: tl.constexpr = span // 16
    byte = _u8(p + (g // (groups * per_byte) * span + g % groups * 16) + j)
    return byte >> (g // groups % per_byte * width) & ((1 << width) - 1)


@triton.jit
def _lookup(t: tensor, index: tensor) -> tensor:
    return tl.load(t + index).to(tl.float32)


@triton.jit
def f16(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p + 2 * j)


@triton.jit
def bf16(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return (_u16(p + 2 * j) << 16).to(tl.float32, bitcast=True)


@triton.jit
def q1_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p + blocks.Q1_0.d) * ((_u16(p + blocks.Q1_0.qs + 2 * g) >> j & 1) * 2 - 1)


@triton.jit
def q2_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p + blocks.Q2_0.d) * ((_u32(p + blocks.Q2_0.qs + 4 * g) >> 2 * j & 3) - 1)


@triton.jit
def q4_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p + blocks.Q4_0.d) * (_weight_bits(p + blocks.Q4_0.qs, g, j, 4, 16) - 8)


@triton.jit
def q4_1(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    scaled = _half(p + blocks.Q4_1.d) * _weight_bits(p + blocks.Q4_1.qs, g, j, 4, 16)
    return scaled + _half(p + blocks.Q4_1.m)


@triton.jit
def _five_bits(qs: tensor, qh: tensor, g: tensor, j: tensor) -> tensor:
    return _weight_bits(qs, g, j, 4, 16) | (_u16(qh + 2 * g) >> j & 1) << 4


@triton.jit
def q5_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    q = _five_bits(p + blocks.Q5_0.qs, p + blocks.Q5_0.qh, g, j)
    return _half(p + blocks.Q5_0.d) * (q - 16)


@triton.jit
def q5_1(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    q = _five_bits(p + blocks.Q5_1.qs, p + blocks.Q5_1.qh, g, j)
    return _half(p + blocks.Q5_1.d) * q + _half(p + blocks.Q5_1.m)


@triton.jit
def q8_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p + blocks.Q8_0.d) * _i8(p + (16 * g + blocks.Q8_0.qs) + j)


@triton.jit
def q2_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    scales = _u8(p + blocks.Q2_K.scales + g)
    q = _weight_bits(p + blocks.Q2_K.qs, g, j, 2, 32)
    d, dmin = _half(p + blocks.Q2_K.d), _half(p + blocks.Q2_K.dmin)
    return d * (scales & 15) * q - dmin * (scales >> 4)


@triton.jit
def q3_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    scale = _bit_field(p + blocks.Q3_K.scales_l, g, 4, 8)
    scale |= _bit_field(p + blocks.Q3_K.scales_h, g, 2, 4) << 4
    q = (
        _weight_bits(p + blocks.Q3_K.qs, g, j, 2, 32)
        | _weight_bits(p + blocks.Q3_K.hmask, g, j, 1, 32) << 2
    )
    return _half(p + blocks.Q3_K.d) * (scale - 32) * (q - 4)


@triton.jit
def _with_k_scales(d: tensor, dmin: tensor, scales: tensor, g: tensor, q: tensor) -> tensor:
    at = scales + g // 2 % 4
    first, second, rest = _u8(at), _u8(at + 4), _u8(at + 8)
    scale = tl.where(g < 8, first & 63, rest & 15 | first >> 6 << 4)
    minimum = tl.where(g < 8, second & 63, rest >> 4 | second >> 6 << 4)
    return _half(d) * scale * q - _half(dmin) * minimum


@triton.jit
def q4_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    q = _weight_bits(p + blocks.Q4_K.qs, g, j, 4, 32)
    return _with_k_scales(p + blocks.Q4_K.d, p + blocks.Q4_K.dmin, p + blocks.Q4_K.scales, g, q)


@triton.jit
def q5_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    q = (
        _weight_bits(p + blocks.Q5_K.qs, g, j, 4, 32)
        | _weight_bits(p + blocks.Q5_K.qh, g, j, 1, 32) << 4
    )
    return _with_k_scales(p + blocks.Q5_K.d, p + blocks.Q5_K.dmin, p + blocks.Q5_K.scales, g, q)


@triton.jit
def q6_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    q = (
        _weight_bits(p + blocks.Q6_K.ql, g, j, 4, 64)
        | _weight_bits(p + blocks.Q6_K.qh, g, j, 2, 32) << 4
    )
    return _half(p + blocks.Q6_K.d) * _i8(p + blocks.Q6_K.scales + g) * (q - 32)


@triton.jit
def tq1_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    at = tl.where(g < 10, g % 2 * 16 + j, 32 + j) + blocks.TQ1_0.qs
    at = tl.where(g < 15, at, j % 4 + blocks.TQ1_0.qh)
    digit = tl.where(g < 10, g // 2, tl.where(g < 15, g - 10, j // 4))
    # The constant holds the powers 1, 3, 9 and 27, a byte for each.
    power = tl.where(digit == 4, 81, 0x1B090301 >> (digit % 4 * 8) & 255)
    return _half(p + blocks.TQ1_0.d) * (((_u8(p + at) * power & 255) * 3 >> 8) - 1)


@triton.jit
def tq2_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p + blocks.TQ2_0.d) * (_weight_bits(p + blocks.TQ2_0.qs, g, j, 2, 32) - 1)


@triton.jit
def mxfp4(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    scale = _lookup(u, _u8(p + blocks.MXFP4.e))
    return scale * _lookup(t, _weight_bits(p + blocks.MXFP4.qs, g, j, 4, 16))


@triton.jit
def nvfp4(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    scale = _lookup(u, _u8(p + blocks.NVFP4.d + g))
    return scale * _lookup(t, _bit_field(p + blocks.NVFP4.qs + 8 * g, j, 4, 8))


@triton.jit
def iq4_nl(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p + blocks.IQ4_NL.d) * _lookup(t, _weight_bits(p + blocks.IQ4_NL.qs, g, j, 4, 16))


@triton.jit
def iq4_xs(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    scale = _bit_field(p + blocks.IQ4_XS.scales_l, g // 2, 4, 1)
    scale |= _bit_field(p + blocks.IQ4_XS.scales_h, g // 2, 2, 1) << 4
    value = _lookup(t, _weight_bits(p + blocks.IQ4_XS.qs, g, j, 4, 16))
    return _half(p + blocks.IQ4_XS.d) * (scale - 32) * value


@triton.jit
def _signed(d: tensor, scale: tensor, value: tensor, signs: tensor, j: tensor, u: tensor) -> tensor:
    return d * (2 * scale + 1) * value * _lookup(u, signs * 8 + j % 8)


@triton.jit
def _signed_by_word(
    d: tensor, word: tensor, value: tensor, g: tensor, j: tensor, u: tensor
) -> tensor:
    return _signed(d, word >> 28 & 15, value, word >> 7 * (g % 2 * 2 + j // 8) & 127, j, u)


@triton.jit
def iq2_xxs(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    at = p + blocks.IQ2_XXS.qs + g // 2 * 8
    value = _lookup(t, _u8(at + g % 2 * 2 + j // 8) * 8 + j % 8)
    return _signed_by_word(_half(p + blocks.IQ2_XXS.d) * 0.125, _u32(at + 4), value, g, j, u)


@triton.jit
def iq3_xxs(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    value = _lookup(t, _u8(p + blocks.IQ3_XXS.qs + 4 * g + j // 4) * 4 + j % 4)
    word = _u32(p + blocks.IQ3_XXS.scales_and_signs + g // 2 * 4)
    return _signed_by_word(_half(p + blocks.IQ3_XXS.d) * 0.25, word, value, g, j, u)


@triton.jit
def iq2_xs(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    qs = _u16(p + blocks.IQ2_XS.qs + 4 * g + j // 8 * 2)
    value = _lookup(t, (qs & 511) * 8 + j % 8)
    scale = _bit_field(p + blocks.IQ2_XS.scales, g, 4, 1)
    return _signed(_half(p + blocks.IQ2_XS.d) * 0.125, scale, value, qs >> 9, j, u)


@triton.jit
def iq2_s(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    i = 2 * g + j // 8
    index = _u8(p + blocks.IQ2_S.qs + i) | _bit_field(p + blocks.IQ2_S.qh, i, 2, 1) << 8
    value = _lookup(t, index * 8 + j % 8)
    scale = _bit_field(p + blocks.IQ2_S.scales, g, 4, 1)
    signs = _u8(p + blocks.IQ2_S.signs + i)
    return _signed(_half(p + blocks.IQ2_S.d) * 0.125, scale, value, signs, j, u)


@triton.jit
def iq3_s(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    i = 4 * g + j // 4
    index = _u8(p + blocks.IQ3_S.qs + i) | _bit_field(p + blocks.IQ3_S.qh, i, 1, 1) << 8
    value = _lookup(t, index * 4 + j % 4)
    scale = _bit_field(p + blocks.IQ3_S.scales, g // 2, 4, 1)
    signs = _u8(p + blocks.IQ3_S.signs + i // 2)
    return _signed(_half(p + blocks.IQ3_S.d), scale, value, signs, j, u)


@triton.jit
def iq1_s(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    i = 2 * g + j // 8
    qh = _u16(p + blocks.IQ1_S.qh + g // 2 * 2)
    index = _u8(p + blocks.IQ1_S.qs + i) | (qh >> i % 4 * 3 & 7) << 8 | qh >> 15 << 11
    scale = _half(p + blocks.IQ1_S.d) * 0.125 * (2 * (qh >> 12 & 7) + 1)
    return scale * _lookup(t, index * 8 + j % 8)


@triton.jit
def iq1_m(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    i = 2 * g + j // 8
    index = _u8(p + blocks.IQ1_M.qs + i) | _bit_field(p + blocks.IQ1_M.qh, i, 4, 1) << 8
    scales = p + blocks.IQ1_M.scales
    low = _u8(scales + 1) >> 4 | _u8(scales + 3) & 240
    high = _u8(scales + 5) >> 4 | _u8(scales + 7) & 240
    d = (low | high << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    scale = _u16(scales + g // 4 * 2) >> g % 4 * 3 & 7
    return d * 0.125 * (2 * scale + 1) * _lookup(t, index * 8 + j % 8)


# Each format's function, then the codebooks that it takes as `t` and `u`.
FUNCTIONS: dict[int, tuple[Any, ...]] = {
    Type.F16: (f16,),
    Type.BF16: (bf16,),
    Type.Q1_0: (q1_0,),
    NewerType.Q2_0: (q2_0,),
    Type.Q4_0: (q4_0,),
    Type.Q4_1: (q4_1,),
    Type.Q5_0: (q5_0,),
    Type.Q5_1: (q5_1,),
    Type.Q8_0: (q8_0,),
    Type.Q2_K: (q2_k,),
    Type.Q3_K: (q3_k,),
    Type.Q4_K: (q4_k,),
    Type.Q5_K: (q5_k,),
    Type.Q6_K: (q6_k,),
    Type.TQ1_0: (tq1_0,),
    Type.TQ2_0: (tq2_0,),
    Type.MXFP4: (mxfp4, "fp4", "e8m0"),
    Type.NVFP4: (nvfp4, "fp4", "ue4m3"),
    Type.IQ4_NL: (iq4_nl, "iq4"),
    Type.IQ4_XS: (iq4_xs, "iq4"),
    Type.IQ1_S: (iq1_s, "iq1"),
    Type.IQ1_M: (iq1_m, "iq1"),
    Type.IQ2_XXS: (iq2_xxs, "iq2_xxs", "signs7"),
    Type.IQ2_XS: (iq2_xs, "iq2_xs", "signs7"),
    Type.IQ2_S: (iq2_s, "iq2_s", "signs8"),
    Type.IQ3_XXS: (iq3_xxs, "iq3_xxs", "signs7"),
    Type.IQ3_S: (iq3_s, "iq3_s", "signs8"),
}
