"""How each of ggml's block formats is dequantized, written once for torch, LLVM and C.

Each function mirrors the `dequantize_row_*` of the same name in ggml's `ggml-quants.c`. It takes
a backend's `Reader` and the fields of one block, which `blocks.py` lists, and says how the weights
are made: ``q * scale + offset``. No product here is rounded more than once in float32, so the
results equal gguf-py's bit for bit whether or not a machine fuses the multiply and the add.

A right shift of bytes is always followed by a mask: on Apple's GPUs, torch 2.5 shifts them as if
they were signed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gguf import GGMLQuantizationType as Type

from ..container.types import BLOCK_SIZES, NewerType, QuantType
from . import blocks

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


class Block:
    """The fields of one block as attributes. Each is read when it is named."""

    def __init__(self, reader: Reader, struct: blocks.Struct) -> None:
        self._reader, self._struct = reader, struct

    def __getattr__(self, name: str) -> Vector:
        offset, dtype = getattr(self._struct, name), self._struct.fields[name]
        if dtype == blocks.half:
            return self._reader.half(offset)
        (count,), size = dtype.shape, dtype.base.itemsize
        if size == 1:
            return self._reader.bytes(offset, count)
        return self._reader.ints(offset, count, size)


def _unpack(r: Reader, data: Vector, bits: int, span: int = 1) -> Vector:
    """Cut bytes into values of `bits` bits. Each run of `span` bytes gives its low bits first."""
    return r.fields(data, bits, range(0, 8, bits), span)


def q1_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(r.lookup("bits", x.qs) * 2 - 1, x.d)


def q2_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(_unpack(r, x.qs, 2) - 1, x.d)


def q4_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(_unpack(r, x.qs, 4, 16) - 8, x.d)


def q4_1(r: Reader, x: Block) -> BlockValues:
    return BlockValues(_unpack(r, x.qs, 4, 16), x.d, x.m)


def _five_bits(r: Reader, x: Block) -> Vector:
    return _unpack(r, x.qs, 4, 16) | r.lookup("bits", x.qh) << 4


def q5_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(_five_bits(r, x) - 16, x.d)


def q5_1(r: Reader, x: Block) -> BlockValues:
    return BlockValues(_five_bits(r, x), x.d, x.m)


def q8_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(x.qs, x.d)


def q2_k(r: Reader, x: Block) -> BlockValues:
    both = x.scales
    scales, mins = x.d * r.to_float(both & 15), x.dmin * r.to_float(both >> 4 & 15)
    return BlockValues(_unpack(r, x.qs, 2, 32), scales, -mins)


def q3_k(r: Reader, x: Block) -> BlockValues:
    q = _unpack(r, x.qs, 2, 32) | _unpack(r, x.hmask, 1, 32) << 2
    scales = _unpack(r, x.scales_l, 4, 8) | _unpack(r, x.scales_h, 2, 4) << 4
    return BlockValues(q - 4, x.d * r.to_float(scales - 32))


def _with_k_scales(r: Reader, x: Block, q: Vector) -> BlockValues:
    """`scales` has eight 6-bit scales and eight 6-bit minimums, as in ggml's `get_scale_min_k4`.

    Bytes 0-3 hold the first four scales and bytes 4-7 the first four minimums. The other four
    of each have their low half in bytes 8-11 and their top two bits above the first four.
    """
    early = x.scales[..., :8] & 63
    late = _unpack(r, x.scales[..., 8:], 4, 4) | x.scales[..., :8] >> 2 & 48
    scales, mins = r.join(early[..., :4], late[..., :4]), r.join(early[..., 4:], late[..., 4:])
    return BlockValues(q, x.d * r.to_float(scales), -(x.dmin * r.to_float(mins)))


def q4_k(r: Reader, x: Block) -> BlockValues:
    return _with_k_scales(r, x, _unpack(r, x.qs, 4, 32))


def q5_k(r: Reader, x: Block) -> BlockValues:
    return _with_k_scales(r, x, _unpack(r, x.qs, 4, 32) | _unpack(r, x.qh, 1, 32) << 4)


def q6_k(r: Reader, x: Block) -> BlockValues:
    q = _unpack(r, x.ql, 4, 64) | _unpack(r, x.qh, 2, 32) << 4
    return BlockValues(q - 32, x.d * r.to_float(x.scales))


def tq1_0(r: Reader, x: Block) -> BlockValues:
    """A byte is a base-3 fraction of five digits, or four in `qh`. Times 3, it drops the first."""
    runs = ((x.qs[..., :32], 5), (x.qs[..., 32:], 5), (x.qh, 4))
    fractions = r.join(*(run * 3**digit for run, digits in runs for digit in range(digits)))
    return BlockValues((r.to_int32(fractions) * 3 >> 8) - 1, x.d)


def tq2_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(_unpack(r, x.qs, 2, 32) - 1, x.d)


def mxfp4(r: Reader, x: Block) -> BlockValues:
    return BlockValues(r.lookup("fp4", _unpack(r, x.qs, 4, 16)), r.lookup("e8m0", x.e))


def nvfp4(r: Reader, x: Block) -> BlockValues:
    return BlockValues(r.lookup("fp4", _unpack(r, x.qs, 4, 8)), r.lookup("ue4m3", x.d))


def iq4_nl(r: Reader, x: Block) -> BlockValues:
    return BlockValues(r.lookup("iq4", _unpack(r, x.qs, 4, 16)), x.d)


def iq4_xs(r: Reader, x: Block) -> BlockValues:
    scales = _unpack(r, x.scales_l, 4) | _unpack(r, x.scales_h, 2) << 4
    return BlockValues(r.lookup("iq4", _unpack(r, x.qs, 4, 16)), x.d * r.to_float(scales - 32))


def _iq_scale(r: Reader, d: Vector, scales: Vector) -> Vector:
    """The IQ types below 4 bits store `s` for the scale `d * (2s + 1)`."""
    return d * r.to_float(scales * 2 + 1)


def _with_signs_and_scales(r: Reader, grid: Vector, words: Vector, d: Vector) -> BlockValues:
    """Each word covers 32 weights with four 7-bit sign patterns and a 4-bit scale."""
    signs = r.lookup("signs7", r.fields(words, 7, (0, 7, 14, 21), 1))
    return BlockValues(grid * signs, _iq_scale(r, d, words >> 28 & 15))


def iq2_xxs(r: Reader, x: Block) -> BlockValues:
    """The words of `qs` alternate: four 8-bit indices, and then their signs and scale."""
    words = x.qs
    grid = r.lookup("iq2_xxs", r.fields(words[..., 0::2], 8, (0, 8, 16, 24), 1))
    return _with_signs_and_scales(r, grid, words[..., 1::2], x.d * 0.125)


def iq3_xxs(r: Reader, x: Block) -> BlockValues:
    return _with_signs_and_scales(r, r.lookup("iq3_xxs", x.qs), x.scales_and_signs, x.d * 0.25)


def iq2_xs(r: Reader, x: Block) -> BlockValues:
    """Each entry of `qs` is a 9-bit index and a 7-bit sign pattern."""
    qs = x.qs
    q = r.lookup("iq2_xs", qs & 511) * r.lookup("signs7", qs >> 9)
    return BlockValues(q, _iq_scale(r, x.d * 0.125, _unpack(r, x.scales, 4)))


def _grid_index(r: Reader, low: Vector, high: Vector) -> Vector:
    return r.to_int32(low) | r.to_int32(high) << 8


def iq2_s(r: Reader, x: Block) -> BlockValues:
    grid = r.lookup("iq2_s", _grid_index(r, x.qs, _unpack(r, x.qh, 2)))
    q = grid * r.lookup("signs8", x.signs)
    return BlockValues(q, _iq_scale(r, x.d * 0.125, _unpack(r, x.scales, 4)))


def iq3_s(r: Reader, x: Block) -> BlockValues:
    grid = r.lookup("iq3_s", _grid_index(r, x.qs, _unpack(r, x.qh, 1)))
    q = grid * r.lookup("signs8", x.signs)
    return BlockValues(q, _iq_scale(r, x.d, _unpack(r, x.scales, 4)))


def iq1_s(r: Reader, x: Block) -> BlockValues:
    """Each entry of `qh` has three high bits for each of four indices, a 3-bit scale and a sign."""
    qh = x.qh
    high = r.fields(qh, 3, (0, 3, 6, 9), 1) | r.fields(qh, 1, (15,) * 4, 1) << 3
    q = r.lookup("iq1", _grid_index(r, x.qs, high))
    return BlockValues(q, _iq_scale(r, x.d * 0.125, qh >> 12 & 7))


def iq1_m(r: Reader, x: Block) -> BlockValues:
    """Each entry of `scales` has four 3-bit scales, and then four bits of the float16 `d`."""
    words = x.scales
    d0, d1, d2, d3 = (words[..., i : i + 1] >> 12 << 4 * i for i in range(4))
    q = r.lookup("iq1", _grid_index(r, x.qs, _unpack(r, x.qh, 4)))
    scales = r.fields(words, 3, (0, 3, 6, 9), 1)
    return BlockValues(q, _iq_scale(r, r.as_half(d0 | d1 | d2 | d3) * 0.125, scales))


@dataclass(frozen=True)
class Format:
    """A block has `size` weights in `nbytes` bytes. Float types have no `struct` and no `read`."""

    qtype: QuantType
    size: int
    nbytes: int
    struct: blocks.Struct | None = None
    read: Callable[[Reader], BlockValues] | None = None

    @property
    def name(self) -> str:
        return self.qtype.name

    def width(self, row_bytes: int) -> int:
        """The number of weights in a row of this many bytes."""
        return row_bytes // self.nbytes * self.size


def _block_format(
    qtype: QuantType, struct: blocks.Struct, function: Callable[[Reader, Block], BlockValues]
) -> Format:
    def read(reader: Reader) -> BlockValues:
        return function(reader, Block(reader, struct))

    return Format(qtype, *BLOCK_SIZES[qtype], struct, read)


_ALL = (
    Format(Type.F16, size=1, nbytes=2),
    Format(Type.BF16, size=1, nbytes=2),
    _block_format(Type.Q1_0, blocks.Q1_0, q1_0),
    _block_format(NewerType.Q2_0, blocks.Q2_0, q2_0),
    _block_format(Type.Q4_0, blocks.Q4_0, q4_0),
    _block_format(Type.Q4_1, blocks.Q4_1, q4_1),
    _block_format(Type.Q5_0, blocks.Q5_0, q5_0),
    _block_format(Type.Q5_1, blocks.Q5_1, q5_1),
    _block_format(Type.Q8_0, blocks.Q8_0, q8_0),
    _block_format(Type.Q2_K, blocks.Q2_K, q2_k),
    _block_format(Type.Q3_K, blocks.Q3_K, q3_k),
    _block_format(Type.Q4_K, blocks.Q4_K, q4_k),
    _block_format(Type.Q5_K, blocks.Q5_K, q5_k),
    _block_format(Type.Q6_K, blocks.Q6_K, q6_k),
    _block_format(Type.TQ1_0, blocks.TQ1_0, tq1_0),
    _block_format(Type.TQ2_0, blocks.TQ2_0, tq2_0),
    _block_format(Type.MXFP4, blocks.MXFP4, mxfp4),
    _block_format(Type.NVFP4, blocks.NVFP4, nvfp4),
    _block_format(Type.IQ1_S, blocks.IQ1_S, iq1_s),
    _block_format(Type.IQ1_M, blocks.IQ1_M, iq1_m),
    _block_format(Type.IQ2_XXS, blocks.IQ2_XXS, iq2_xxs),
    _block_format(Type.IQ2_XS, blocks.IQ2_XS, iq2_xs),
    _block_format(Type.IQ2_S, blocks.IQ2_S, iq2_s),
    _block_format(Type.IQ3_XXS, blocks.IQ3_XXS, iq3_xxs),
    _block_format(Type.IQ3_S, blocks.IQ3_S, iq3_s),
    _block_format(Type.IQ4_NL, blocks.IQ4_NL, iq4_nl),
    _block_format(Type.IQ4_XS, blocks.IQ4_XS, iq4_xs),
)

FORMATS: dict[int, Format] = {fmt.qtype: fmt for fmt in _ALL}

# F32 needs no kernel. But as a packed weight, a large one can stay in the map like the others.
PACKABLE: dict[int, Format] = FORMATS | {Type.F32: Format(Type.F32, size=1, nbytes=4)}
