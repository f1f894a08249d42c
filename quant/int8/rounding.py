"""Rounds a run of activations to 8 bits, with one scale."""

from __future__ import annotations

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


def round_run(b: ir.IRBuilder, source: ir.Value, count: int) -> RoundedRun:
    """Round the floats at `source`. If one is not finite, neither is the scale."""

    def larger(left: ir.Value, right: ir.Value) -> ir.Value:
        return b.select(b.icmp_signed(">", left, right), left, right)

    x, integers = load(b, source, F32, count), ir.VectorType(I32, count)
    # Without its sign, a float's bit pattern grows with its size, and NaN's is the largest.
    magnitudes = b.and_(b.bitcast(x, integers), constant(I32, [0x7FFFFFFF] * count))
    largest = b.bitcast(larger(reduce_lanes(b, magnitudes, larger), I32(_SMALLEST_BITS)), F32)
    scaled = b.fmul(x, splat(b, b.fdiv(F32(LARGEST), largest), count))
    bits = b.bitcast(b.fadd(scaled, constant(F32, [_ROUNDER] * count)), integers)
    rounded = b.sub(bits, constant(I32, [_ROUNDER_BITS] * count))
    values = b.trunc(rounded, ir.VectorType(I8, count))
    return RoundedRun(values, b.fmul(largest, F32(1 / LARGEST)), reduce_lanes(b, rounded, b.add))
