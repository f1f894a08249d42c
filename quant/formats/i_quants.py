"""The IQ types, whose quants are indices into a codebook."""

from __future__ import annotations

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from .fields import ScaleField, half, u8, u16, u32
from .reader import Block, BlockValues, Codebook, Reader, Vector, bits_of, unpack
from .registry import block_format


def _grid(gguf_class: Any) -> np.ndarray:
    gguf_class.init_grid()
    return gguf_class.grid.reshape(gguf_class.grid_shape).astype(np.int8)


def _iq1_grid() -> np.ndarray:
    """Return the grid in eighths. Bit 11 of an index says whether 1/8 is added or taken away."""
    eighths = 8 * _grid(quants.IQ1_S)
    return np.concatenate([eighths + 1, eighths - 1])


def _signs(patterns: np.ndarray) -> np.ndarray:
    return 1 - 2 * bits_of(patterns).view(np.int8)


SIGNS_8 = Codebook("signs8", lambda: _signs(np.arange(256)))
SIGNS_7 = Codebook("signs7", lambda: _signs(np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)))
IQ1_GRID = Codebook("iq1", _iq1_grid)
IQ2_XXS_GRID = Codebook("iq2_xxs", lambda: _grid(quants.IQ2_XXS))
IQ2_XS_GRID = Codebook("iq2_xs", lambda: _grid(quants.IQ2_XS))
IQ2_S_GRID = Codebook("iq2_s", lambda: _grid(quants.IQ2_S))
IQ3_XXS_GRID = Codebook("iq3_xxs", lambda: _grid(quants.IQ3_XXS))
IQ3_S_GRID = Codebook("iq3_s", lambda: _grid(quants.IQ3_S))
IQ4_VALUES = Codebook("iq4", lambda: np.array(quants.IQ4_NL.kvalues, np.int8)[:, None])


class WordsWithHalf(ScaleField):
    """Four 16-bit words whose top four bits together are one float16."""

    _SHIFTS = np.array([0, 4, 8, 12], np.uint16)

    def __init__(self) -> None:
        super().__init__("<u2", 4)

    def largest(self, stored: np.ndarray) -> float:
        return half.largest(np.bitwise_or.reduce(stored >> 12 << self._SHIFTS, axis=1))

    def store(self, stored: np.ndarray, scales: np.ndarray) -> None:
        bits = scales[:, :1].astype(np.float16).view(np.uint16)
        stored[:] = stored & 0x0FFF | bits >> self._SHIFTS << 12


def _iq_scale(r: Reader, d: Vector, scales: Vector) -> Vector:
    """Return `d * (2s + 1)` for each stored `s`, as the IQ types below 4 bits do."""
    return d * r.to_float(scales * 2 + 1)


def _grid_index(r: Reader, low: Vector, high: Vector) -> Vector:
    return r.to_int32(low) | r.to_int32(high) << 8


def _with_signs_and_scales(r: Reader, grid: Vector, words: Vector, d: Vector) -> BlockValues:
    """Apply `words`, each of which has four 7-bit sign patterns and a 4-bit scale."""
    signs = r.lookup(SIGNS_7, r.fields(words, 7, (0, 7, 14, 21), 1))
    return BlockValues(grid * signs, _iq_scale(r, d, words >> 28 & 15))


@block_format(Type.IQ1_S, d=half, qs=u8(32), qh=u16(8))
def iq1_s(r: Reader, x: Block) -> BlockValues:
    # Each entry of `qh` has three high bits for each of four indices, a 3-bit scale and a sign.
    qh = x.qh
    high = r.fields(qh, 3, (0, 3, 6, 9), 1) | r.fields(qh, 1, (15,) * 4, 1) << 3
    q = r.lookup(IQ1_GRID, _grid_index(r, x.qs, high))
    return BlockValues(q, _iq_scale(r, x.d * 0.125, qh >> 12 & 7))


@block_format(Type.IQ1_M, qs=u8(32), qh=u8(16), scales=WordsWithHalf())
def iq1_m(r: Reader, x: Block) -> BlockValues:
    # Each entry of `scales` has four 3-bit scales, and then four bits of the float16 `d`.
    words = x.scales
    d0, d1, d2, d3 = (words[..., i : i + 1] >> 12 << 4 * i for i in range(4))
    q = r.lookup(IQ1_GRID, _grid_index(r, x.qs, unpack(r, x.qh, 4)))
    scales = r.fields(words, 3, (0, 3, 6, 9), 1)
    return BlockValues(q, _iq_scale(r, r.as_half(d0 | d1 | d2 | d3) * 0.125, scales))


@block_format(Type.IQ2_XXS, d=half, qs=u32(16))
def iq2_xxs(r: Reader, x: Block) -> BlockValues:
    # The words of `qs` alternate: four 8-bit indices, and then their signs and scale.
    words = x.qs
    grid = r.lookup(IQ2_XXS_GRID, r.fields(words[..., 0::2], 8, (0, 8, 16, 24), 1))
    return _with_signs_and_scales(r, grid, words[..., 1::2], x.d * 0.125)


@block_format(Type.IQ2_XS, d=half, qs=u16(32), scales=u8(8))
def iq2_xs(r: Reader, x: Block) -> BlockValues:
    # Each entry of `qs` is a 9-bit index and a 7-bit sign pattern.
    qs = x.qs
    q = r.lookup(IQ2_XS_GRID, qs & 511) * r.lookup(SIGNS_7, qs >> 9)
    return BlockValues(q, _iq_scale(r, x.d * 0.125, unpack(r, x.scales, 4)))


@block_format(Type.IQ2_S, d=half, qs=u8(32), signs=u8(32), qh=u8(8), scales=u8(8))
def iq2_s(r: Reader, x: Block) -> BlockValues:
    grid = r.lookup(IQ2_S_GRID, _grid_index(r, x.qs, unpack(r, x.qh, 2)))
    q = grid * r.lookup(SIGNS_8, x.signs)
    return BlockValues(q, _iq_scale(r, x.d * 0.125, unpack(r, x.scales, 4)))


@block_format(Type.IQ3_XXS, d=half, qs=u8(64), scales_and_signs=u32(8))
def iq3_xxs(r: Reader, x: Block) -> BlockValues:
    return _with_signs_and_scales(r, r.lookup(IQ3_XXS_GRID, x.qs), x.scales_and_signs, x.d * 0.25)


@block_format(Type.IQ3_S, d=half, qs=u8(64), qh=u8(8), signs=u8(32), scales=u8(4))
def iq3_s(r: Reader, x: Block) -> BlockValues:
    grid = r.lookup(IQ3_S_GRID, _grid_index(r, x.qs, unpack(r, x.qh, 1)))
    q = grid * r.lookup(SIGNS_8, x.signs)
    return BlockValues(q, _iq_scale(r, x.d, unpack(r, x.scales, 4)))


@block_format(Type.IQ4_NL, d=half, qs=u8(16))
def iq4_nl(r: Reader, x: Block) -> BlockValues:
    return BlockValues(r.lookup(IQ4_VALUES, unpack(r, x.qs, 4, 16)), x.d)


@block_format(Type.IQ4_XS, d=half, scales_h=u8(2), scales_l=u8(4), qs=u8(128))
def iq4_xs(r: Reader, x: Block) -> BlockValues:
    scales = unpack(r, x.scales_l, 4) | unpack(r, x.scales_h, 2) << 4
    return BlockValues(r.lookup(IQ4_VALUES, unpack(r, x.qs, 4, 16)), x.d * r.to_float(scales - 32))
