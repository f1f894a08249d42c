"""Rounds a run of activations to 8 bits, with one scale."""

from __future__ import annotations

import functools
from typing import NamedTuple

from llvmlite import ir

from ..backends.llvm_builder import F32, I8, I32, constant, load, reduce_lanes, splat
from .instructions import LARGEST

# In a float of this size the last bit is worth 1. So adding it rounds, to even, and leaves the
# integer in the low bits.
_ROUNDER, _ROUNDER_BITS = 12582912.0, 0x4B400000
# The bits of 2^-100. A run of zeros takes it as its largest value, so that nothing divides by 0.
_SMALLEST_BITS = 27 << 23


class RoundedRun(NamedTuple):
    """The bytes, the float that they are multiples of, and their sum as a 32-bit integer."""

    values: ir.Value
    scale: ir.Value
    total: ir.Value


def largest_magnitude(b: ir.IRBuilder, *vectors: ir.Value) -> ir.Value:
    """Return the largest magnitude of some floats. It is never 0, and NaN if one of them is."""

    def larger(left: ir.Value, right: ir.Value) -> ir.Value:
        return b.select(b.icmp_signed(">", left, right), left, right)

    # Without its sign, a float's bit pattern grows with its size, and NaN's is the largest.
    mask = constant(I32, [0x7FFFFFFF] * vectors[0].type.count)
    magnitudes = functools.reduce(larger, (b.and_(b.bitcast(v, mask.type), mask) for v in vectors))
    return b.bitcast(larger(reduce_lanes(b, magnitudes, larger), I32(_SMALLEST_BITS)), F32)


def nearest_integers(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Round floats of less than 2^22 to 32-bit integers."""
    count = x.type.count
    bits = b.bitcast(b.fadd(x, constant(F32, [_ROUNDER] * count)), ir.VectorType(I32, count))
    return b.sub(bits, constant(I32, [_ROUNDER_BITS] * count))


def round_run(b: ir.IRBuilder, source: ir.Value, count: int) -> RoundedRun:
    """Round the floats at `source`. If one is not finite, neither is the scale."""
    x = load(b, source, F32, count)
    largest = largest_magnitude(b, x)
    rounded = nearest_integers(b, b.fmul(x, splat(b, b.fdiv(F32(LARGEST), largest), count)))
    values = b.trunc(rounded, ir.VectorType(I8, count))
    return RoundedRun(values, b.fmul(largest, F32(1 / LARGEST)), reduce_lanes(b, rounded, b.add))
