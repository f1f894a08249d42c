"""ggml's block formats, written once for torch, LLVM and the generated GPU kernels.

Each function reads one block through a `Reader` and says how its weights are made:
``q * scale + offset``. Comments give the byte layout. No product here is rounded more than once
in float32, so the results equal gguf-py's bit for bit whether or not a machine fuses the
multiply and the add.

A right shift of bytes is always followed by a mask: on Apple's GPUs, torch 2.5 shifts them as if
they were signed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

# A backend's vector: bytes (whose arithmetic wraps), 32-bit integers or floats.
Vector = Any


class Reader(Protocol):
    """What a backend offers a format. Vectors also have Python's operators and `[..., slice]`."""

    def bytes(self, at: int, count: int) -> Vector: ...

    def ints(self, at: int, count: int, size: int) -> Vector:
        """Little-endian integers of 2 or 4 bytes, as 32-bit integers."""

    def half(self, at: int) -> Vector:
        """One float16, as a float."""

    def fields(self, x: Vector, width: int, shifts: Sequence[int], span: int) -> Vector:
        """Cut `x` into runs of `span`; each run gives, shift by shift, `width` bits per entry."""

    def lookup(self, name: str, index: Vector) -> Vector:
        """The rows of a codebook, joined."""

    def join(self, *parts: Vector) -> Vector: ...

    def to_int32(self, x: Vector) -> Vector:
        """Unsigned bytes as 32-bit integers."""

    def to_float(self, x: Vector) -> Vector:
        """Integers as floats. Bytes count as signed."""

    def as_half(self, x: Vector) -> Vector:
        """The floats whose float16 bit patterns `x` holds."""


class BlockValues(NamedTuple):
    """One integer per weight; each scale and offset covers an equal run of them."""

    q: Vector
    scale: Vector
    offset: Vector | None = None


def _unpack(b: Reader, at: int, count: int, width: int, span: int = 1) -> Vector:
    """Every `width`-bit field of `count` bytes, low bits first within each run of `span`."""
    return b.fields(b.bytes(at, count), width, range(0, 8, width), span)


def q4_0(b: Reader) -> BlockValues:  # d | qs[16]
    return BlockValues(_unpack(b, 2, 16, 4, 16) - 8, b.half(0))


def q4_1(b: Reader) -> BlockValues:  # d | m | qs[16]
    return BlockValues(_unpack(b, 4, 16, 4, 16), b.half(0), b.half(2))


def _five_bits(b: Reader, at: int) -> Vector:  # qh[4] | qs[16]
    return _unpack(b, at + 4, 16, 4, 16) | b.lookup("bits", b.bytes(at, 4)) << 4


def q5_0(b: Reader) -> BlockValues:  # d | qh | qs
    return BlockValues(_five_bits(b, 2) - 16, b.half(0))


def q5_1(b: Reader) -> BlockValues:  # d | m | qh | qs
    return BlockValues(_five_bits(b, 4), b.half(0), b.half(2))


def q8_0(b: Reader) -> BlockValues:  # d | qs[32]
    return BlockValues(b.bytes(2, 32), b.half(0))


def q2_k(b: Reader) -> BlockValues:  # scales[16] | qs[64] | d | dmin
    scales = b.bytes(0, 16)
    scale, low = b.half(80) * b.to_float(scales & 15), b.half(82) * b.to_float(scales >> 4 & 15)
    return BlockValues(_unpack(b, 16, 64, 2, 32), scale, -low)


def q3_k(b: Reader) -> BlockValues:  # hmask[32] | qs[64] | scales[12] | d
    q = _unpack(b, 32, 64, 2, 32) | _unpack(b, 0, 32, 1, 32) << 2
    scales = _unpack(b, 96, 8, 4, 8) | _unpack(b, 104, 4, 2, 4) << 4
    return BlockValues(q - 4, b.half(108) * b.to_float(scales - 32))


def _with_k_scales(b: Reader, q: Vector) -> BlockValues:
    """d | dmin | scales[12]: eight 6-bit scales and eight 6-bit minimums.

    Bytes 0-3 hold the first four scales and bytes 4-7 the first four minimums. The other four
    of each have their low half in bytes 8-11 and their top two bits above the first four.
    """
    early = b.bytes(4, 8) & 63
    late = _unpack(b, 12, 4, 4, 4) | b.bytes(4, 8) >> 2 & 48
    scales, lows = b.join(early[..., :4], late[..., :4]), b.join(early[..., 4:], late[..., 4:])
    return BlockValues(q, b.half(0) * b.to_float(scales), -(b.half(2) * b.to_float(lows)))


def q4_k(b: Reader) -> BlockValues:  # d | dmin | scales[12] | qs[128]
    return _with_k_scales(b, _unpack(b, 16, 128, 4, 32))


def q5_k(b: Reader) -> BlockValues:  # d | dmin | scales[12] | qh[32] | qs[128]
    return _with_k_scales(b, _unpack(b, 48, 128, 4, 32) | _unpack(b, 16, 32, 1, 32) << 4)


def q6_k(b: Reader) -> BlockValues:  # ql[128] | qh[64] | scales[16] | d
    q = _unpack(b, 0, 128, 4, 64) | _unpack(b, 128, 64, 2, 32) << 4
    return BlockValues(q - 32, b.half(208) * b.to_float(b.bytes(192, 16)))


def tq1_0(b: Reader) -> BlockValues:  # qs[32] | qs[16] | qh[4] | d
    # A byte is a base-3 fraction: multiplying by 3 drops its leading digit.
    runs = ((b.bytes(0, 32), 5), (b.bytes(32, 16), 5), (b.bytes(48, 4), 4))
    fractions = b.join(*(run * 3**digit for run, digits in runs for digit in range(digits)))
    return BlockValues((b.to_int32(fractions) * 3 >> 8) - 1, b.half(52))


def tq2_0(b: Reader) -> BlockValues:  # qs[64] | d
    return BlockValues(_unpack(b, 0, 64, 2, 32) - 1, b.half(64))


def mxfp4(b: Reader) -> BlockValues:  # e | qs[16]
    return BlockValues(b.lookup("fp4", _unpack(b, 1, 16, 4, 16)), b.lookup("e8m0", b.bytes(0, 1)))


def nvfp4(b: Reader) -> BlockValues:  # d[4] | qs[32]
    return BlockValues(b.lookup("fp4", _unpack(b, 4, 32, 4, 8)), b.lookup("ue4m3", b.bytes(0, 4)))


def iq4_nl(b: Reader) -> BlockValues:  # d | qs[16]
    return BlockValues(b.lookup("iq4", _unpack(b, 2, 16, 4, 16)), b.half(0))


def iq4_xs(b: Reader) -> BlockValues:  # d | scales_h[2] | scales_l[4] | qs[128]
    scales = _unpack(b, 4, 4, 4) | _unpack(b, 2, 2, 2) << 4
    return BlockValues(
        b.lookup("iq4", _unpack(b, 8, 128, 4, 16)), b.half(0) * b.to_float(scales - 32)
    )


def _iq_scale(b: Reader, d: Vector, scales: Vector) -> Vector:
    return d * b.to_float(scales * 2 + 1)


def _signed_by_words(b: Reader, grid: Vector, words: Vector, step: float) -> BlockValues:
    """Each word covers 32 weights with four 7-bit sign patterns and a 4-bit scale."""
    signs = b.lookup("signs7", b.fields(words, 7, (0, 7, 14, 21), 1))
    return BlockValues(grid * signs, _iq_scale(b, b.half(0) * step, words >> 28 & 15))


def iq2_xxs(b: Reader) -> BlockValues:  # d | 8 x (index[4] | word)
    words = b.ints(2, 16, 4)
    grid = b.lookup("iq2_xxs", b.fields(words[..., 0::2], 8, (0, 8, 16, 24), 1))
    return _signed_by_words(b, grid, words[..., 1::2], 0.125)


def iq3_xxs(b: Reader) -> BlockValues:  # d | index[64] | word[8]
    return _signed_by_words(b, b.lookup("iq3_xxs", b.bytes(2, 64)), b.ints(66, 8, 4), 0.25)


def iq2_xs(b: Reader) -> BlockValues:  # d | 32 x (9-bit index, 7-bit signs) | scales[8]
    qs = b.ints(2, 32, 2)
    q = b.lookup("iq2_xs", qs & 511) * b.lookup("signs7", qs >> 9)
    return BlockValues(q, _iq_scale(b, b.half(0) * 0.125, _unpack(b, 66, 8, 4)))


def _index(b: Reader, low: Vector, high: Vector) -> Vector:
    return b.to_int32(low) | b.to_int32(high) << 8


def iq2_s(b: Reader) -> BlockValues:  # d | qs[32] | signs[32] | qh[8] | scales[8]
    grid = b.lookup("iq2_s", _index(b, b.bytes(2, 32), _unpack(b, 66, 8, 2)))
    q = grid * b.lookup("signs8", b.bytes(34, 32))
    return BlockValues(q, _iq_scale(b, b.half(0) * 0.125, _unpack(b, 74, 8, 4)))


def iq3_s(b: Reader) -> BlockValues:  # d | qs[64] | qh[8] | signs[32] | scales[4]
    grid = b.lookup("iq3_s", _index(b, b.bytes(2, 64), _unpack(b, 66, 8, 1)))
    q = grid * b.lookup("signs8", b.bytes(74, 32))
    return BlockValues(q, _iq_scale(b, b.half(0), _unpack(b, 106, 4, 4)))


def iq1_s(b: Reader) -> BlockValues:  # d | qs[32] | 8 x (four 3-bit qh, 3-bit scale, sign)
    qh = b.ints(34, 8, 2)
    high = b.fields(qh, 3, (0, 3, 6, 9), 1) | b.fields(qh, 1, (15,) * 4, 1) << 3
    q = b.lookup("iq1", _index(b, b.bytes(2, 32), high))
    return BlockValues(q, _iq_scale(b, b.half(0) * 0.125, qh >> 12 & 7))


def iq1_m(b: Reader) -> BlockValues:  # qs[32] | qh[16] | 4 x (four 3-bit scales, 4 bits of d)
    words = b.ints(48, 4, 2)
    d0, d1, d2, d3 = (words[..., i : i + 1] >> 12 << 4 * i for i in range(4))
    q = b.lookup("iq1", _index(b, b.bytes(0, 32), _unpack(b, 32, 16, 4)))
    scales = b.fields(words, 3, (0, 3, 6, 9), 1)
    return BlockValues(q, _iq_scale(b, b.as_half(d0 | d1 | d2 | d3) * 0.125, scales))


@dataclass(frozen=True)
class Format:
    """`size` weights in `nbytes` bytes. The two 16-bit float types need no `read`."""

    qtype: Type
    size: int
    nbytes: int
    read: Callable[[Reader], BlockValues] | None

    @property
    def name(self) -> str:
        return self.qtype.name

    def width(self, row_bytes: int) -> int:
        return row_bytes // self.nbytes * self.size


_READERS = (
    *(q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, tq1_0, tq2_0, mxfp4, nvfp4),
    *(iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, iq4_nl, iq4_xs),
)

FORMATS: dict[int, Format] = {
    qtype: Format(qtype, *GGML_QUANT_SIZES[qtype], read)
    for qtype, read in (
        (Type.F16, None),
        (Type.BF16, None),
        *((Type[read.__name__.upper()], read) for read in _READERS),
    )
}
