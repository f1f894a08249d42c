"""ggml's block formats in Triton. `formats.py` has the byte layouts.

Each function gives weight `16 * g + j` of the block at `p` in float32. Scales depend on the group
`g` alone, so they are loaded once per 16 weights. `t` and `u` point at the format's codebooks.
"""

from typing import Any

import triton
import triton.language as tl
from gguf import GGMLQuantizationType as Type
from triton.language import tensor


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
def _small(p: tensor, i: tensor, width: tl.constexpr, span: tl.constexpr) -> tensor:
    """Field `i`, where each run of `span` bytes gives its low fields first."""
    per_byte: tl.constexpr = 8 // width
    byte = _u8(p + i // (span * per_byte) * span + i % span)
    return byte >> (i // span % per_byte * width) & ((1 << width) - 1)


@triton.jit
def _plane(p: tensor, g: tensor, j: tensor, width: tl.constexpr, span: tl.constexpr) -> tensor:
    """The same for one field per weight, where a run is whole groups."""
    per_byte: tl.constexpr = 8 // width
    groups: tl.constexpr = span // 16
    byte = _u8(p + (g // (groups * per_byte) * span + g % groups * 16) + j)
    return byte >> (g // groups % per_byte * width) & ((1 << width) - 1)


@triton.jit
def _entry(t: tensor, index: tensor) -> tensor:
    return tl.load(t + index).to(tl.float32)


@triton.jit
def f16(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p + 2 * j)


@triton.jit
def bf16(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return (_u16(p + 2 * j) << 16).to(tl.float32, bitcast=True)


@triton.jit
def q4_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p) * (_plane(p + 2, g, j, 4, 16) - 8)


@triton.jit
def q4_1(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p) * _plane(p + 4, g, j, 4, 16) + _half(p + 2)


@triton.jit
def _five_bits(p: tensor, g: tensor, j: tensor) -> tensor:
    return _plane(p + 4, g, j, 4, 16) | (_u16(p + 2 * g) >> j & 1) << 4


@triton.jit
def q5_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p) * (_five_bits(p + 2, g, j) - 16)


@triton.jit
def q5_1(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p) * _five_bits(p + 4, g, j) + _half(p + 2)


@triton.jit
def q8_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p) * _i8(p + (2 + 16 * g) + j)


@triton.jit
def q2_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    scales = _u8(p + g)
    q = _plane(p + 16, g, j, 2, 32)
    return _half(p + 80) * (scales & 15) * q - _half(p + 82) * (scales >> 4)


@triton.jit
def q3_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    scale = _small(p + 96, g, 4, 8) | _small(p + 104, g, 2, 4) << 4
    q = _plane(p + 32, g, j, 2, 32) | _plane(p, g, j, 1, 32) << 2
    return _half(p + 108) * (scale - 32) * (q - 4)


@triton.jit
def _with_k_scales(p: tensor, g: tensor, q: tensor) -> tensor:
    at = p + g // 2 % 4
    first, second, rest = _u8(at + 4), _u8(at + 8), _u8(at + 12)
    scale = tl.where(g < 8, first & 63, rest & 15 | first >> 6 << 4)
    low = tl.where(g < 8, second & 63, rest >> 4 | second >> 6 << 4)
    return _half(p) * scale * q - _half(p + 2) * low


@triton.jit
def q4_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _with_k_scales(p, g, _plane(p + 16, g, j, 4, 32))


@triton.jit
def q5_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _with_k_scales(p, g, _plane(p + 48, g, j, 4, 32) | _plane(p + 16, g, j, 1, 32) << 4)


@triton.jit
def q6_k(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    q = _plane(p, g, j, 4, 64) | _plane(p + 128, g, j, 2, 32) << 4
    return _half(p + 208) * _i8(p + 192 + g) * (q - 32)


@triton.jit
def tq1_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    at = tl.where(g < 10, g % 2 * 16 + j, tl.where(g < 15, 32 + j, 48 + j % 4))
    digit = tl.where(g < 10, g // 2, tl.where(g < 15, g - 10, j // 4))
    power = tl.where(digit == 4, 81, 0x1B090301 >> (digit % 4 * 8) & 255)  # 1, 3, 9, 27
    return _half(p + 52) * (((_u8(p + at) * power & 255) * 3 >> 8) - 1)


@triton.jit
def tq2_0(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p + 64) * (_plane(p, g, j, 2, 32) - 1)


@triton.jit
def mxfp4(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _entry(u, _u8(p)) * _entry(t, _plane(p + 1, g, j, 4, 16))


@triton.jit
def nvfp4(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _entry(u, _u8(p + g)) * _entry(t, _small(p + 4 + 8 * g, j, 4, 8))


@triton.jit
def iq4_nl(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    return _half(p) * _entry(t, _plane(p + 2, g, j, 4, 16))


@triton.jit
def iq4_xs(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    scale = _small(p + 4, g // 2, 4, 1) | _small(p + 2, g // 2, 2, 1) << 4
    return _half(p) * (scale - 32) * _entry(t, _plane(p + 8, g, j, 4, 16))


@triton.jit
def _signed(d: tensor, scale: tensor, value: tensor, signs: tensor, j: tensor, u: tensor) -> tensor:
    return d * (2 * scale + 1) * value * _entry(u, signs * 8 + j % 8)


@triton.jit
def _signed_by_word(
    d: tensor, word: tensor, value: tensor, g: tensor, j: tensor, u: tensor
) -> tensor:
    return _signed(d, word >> 28 & 15, value, word >> 7 * (g % 2 * 2 + j // 8) & 127, j, u)


@triton.jit
def iq2_xxs(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    at = p + 2 + g // 2 * 8
    value = _entry(t, _u8(at + g % 2 * 2 + j // 8) * 8 + j % 8)
    return _signed_by_word(_half(p) * 0.125, _u32(at + 4), value, g, j, u)


@triton.jit
def iq3_xxs(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    value = _entry(t, _u8(p + 2 + 4 * g + j // 4) * 4 + j % 4)
    return _signed_by_word(_half(p) * 0.25, _u32(p + 66 + g // 2 * 4), value, g, j, u)


@triton.jit
def iq2_xs(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    qs = _u16(p + 2 + 4 * g + j // 8 * 2)
    value = _entry(t, (qs & 511) * 8 + j % 8)
    return _signed(_half(p) * 0.125, _small(p + 66, g, 4, 1), value, qs >> 9, j, u)


@triton.jit
def iq2_s(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    i = 2 * g + j // 8
    value = _entry(t, (_u8(p + 2 + i) | _small(p + 66, i, 2, 1) << 8) * 8 + j % 8)
    return _signed(_half(p) * 0.125, _small(p + 74, g, 4, 1), value, _u8(p + 34 + i), j, u)


@triton.jit
def iq3_s(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    i = 4 * g + j // 4
    value = _entry(t, (_u8(p + 2 + i) | _small(p + 66, i, 1, 1) << 8) * 4 + j % 4)
    return _signed(_half(p), _small(p + 106, g // 2, 4, 1), value, _u8(p + 74 + i // 2), j, u)


@triton.jit
def iq1_s(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    i = 2 * g + j // 8
    qh = _u16(p + 34 + g // 2 * 2)
    index = _u8(p + 2 + i) | (qh >> i % 4 * 3 & 7) << 8 | qh >> 15 << 11
    return _half(p) * 0.125 * (2 * (qh >> 12 & 7) + 1) * _entry(t, index * 8 + j % 8)


@triton.jit
def iq1_m(p: tensor, g: tensor, j: tensor, t: tensor, u: tensor) -> tensor:
    i = 2 * g + j // 8
    index = _u8(p + i) | _small(p + 32, i, 4, 1) << 8
    low, high = _u8(p + 49) >> 4 | _u8(p + 51) & 240, _u8(p + 53) >> 4 | _u8(p + 55) & 240
    d = (low | high << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    scale = _u16(p + 48 + g // 4 * 2) >> g % 4 * 3 & 7
    return d * 0.125 * (2 * scale + 1) * _entry(t, index * 8 + j % 8)


# Each format's function, then the codebooks that it takes as `t` and `u`.
FUNCTIONS: dict[int, tuple[Any, ...]] = {
    Type.F16: (f16,),
    Type.BF16: (bf16,),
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
