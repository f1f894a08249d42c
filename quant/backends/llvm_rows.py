"""The functions that the llvm backend compiles for each format. They work on a row of weights.

`dequantize(packed, out, width)` stores the weights, and `dot(packed, x, width, sums_of_x)` returns
their dot product with `x`. A format with offsets has `sum_runs(x, out, width)` to make those sums.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from llvmlite import ir

from ..formats import Format
from .llvm_builder import (
    CACHE_LINE,
    F32,
    I8,
    I64,
    PTR,
    VOID,
    Sum,
    address,
    barrier,
    cell,
    function,
    load,
    loop,
    multiply_add,
    prefetch,
    shuffle,
    sum_of_lanes,
)
from .llvm_processors import AVX2, VectorUnit
from .llvm_reader import LlvmVector, block_size, read_block

CONVERT = ir.FunctionType(VOID, [PTR, PTR, I64])
DOT = ir.FunctionType(F32, [PTR, PTR, I64, PTR])

# So many weights are unpacked at a time. Every block has a multiple of it.
_UNPACKED = 32
# No format changes its scale more often, and no vector is longer.
_SHORTEST_RUN = 16
# How far ahead `dot` asks for the bytes of a weight.
_PREFETCH_BYTES = 8192


class _BlockFloats:
    """The values of the block at one address, as vectors of floats."""

    def __init__(self, b: ir.IRBuilder, fmt: Format, start: ir.Value, unit: VectorUnit) -> None:
        self.b, self.lanes, self.size = b, unit.lanes, block_size(fmt)
        self._q, self.scales, self.offsets = read_block(b, fmt, start, unit)
        self._stored = self._store_bytes() if self._q.kind == I8 and unit.widens_on_load else None

    def _store_bytes(self) -> ir.Value:
        """Store the unpacked quants on the stack, and return their address.

        x86 widens bytes as it loads them, but needs two shuffles for those in a register.
        """
        b = self.b
        with b.goto_entry_block():
            place = b.alloca(I8, self.size)
            place.align, place.type = CACHE_LINE, PTR
        for first in range(0, self.size, _UNPACKED):
            b.store(self._q.run(first, _UNPACKED), address(b, place, first, I8), align=1)
        barrier(b, place)
        return place

    def q(self, first: int) -> ir.Value:
        """Return the quants, as floats, of the vector of weights that begins at `first`."""
        b, lanes = self.b, self.lanes
        if self._stored is None:
            at = first % _SHORTEST_RUN
            vector = shuffle(b, self._q.run(first - at, _SHORTEST_RUN), range(at, at + lanes))
        else:
            vector = load(b, address(b, self._stored, first, I8), I8, lanes)
        return vector if self._q.kind == F32 else b.sitofp(vector, ir.VectorType(F32, lanes))

    def spread(self, per_run: LlvmVector, first: int) -> ir.Value:
        """Return the scale or offset of the vector of weights that begins at `first`."""
        run = first * per_run.count // self.size
        return shuffle(self.b, per_run.run(0, per_run.count), [run] * self.lanes)


def _block_bytes(fmt: Format) -> int:
    return block_size(fmt) // fmt.size * fmt.nbytes


@contextmanager
def each_block(b: ir.IRBuilder, fmt: Format) -> Iterator[ir.Value]:
    source, _, width = b.function.args[:3]
    source.add_attribute("noalias")
    with loop(b, b.udiv(width, I64(block_size(fmt)))) as number:
        yield number


def prefetch_ahead(b: ir.IRBuilder, block: ir.Value, fmt: Format) -> None:
    for line in range(0, _block_bytes(fmt), CACHE_LINE):
        prefetch(b, address(b, block, _PREFETCH_BYTES + line, I8))


def _dequantize(module: ir.Module, fmt: Format, unit: VectorUnit) -> None:
    b = function(module, "dequantize", CONVERT)
    packed, out, _ = b.function.args
    with each_block(b, fmt) as number:
        block = _BlockFloats(b, fmt, cell(b, packed, _block_bytes(fmt), number, kind=I8), unit)
        for first in range(0, block.size, unit.lanes):
            vector = block.q(first)
            if block.scales and block.offsets:
                scale, offset = (block.spread(v, first) for v in (block.scales, block.offsets))
                vector = multiply_add(b, vector, scale, offset)
            elif block.scales:
                vector = b.fmul(vector, block.spread(block.scales, first))
            b.store(vector, cell(b, out, block.size, number, first), align=4)
    b.ret_void()


@cache
def offsets_per_block(fmt: Format) -> int:
    offsets = read_block(ir.IRBuilder(), fmt, PTR(None), AVX2)[2]  # It emits nothing.
    return offsets.count if offsets else 0


def _sum_runs(module: ir.Module, fmt: Format) -> None:
    b, length = function(module, "sum_runs", CONVERT), fmt.size // offsets_per_block(fmt)
    x, out, width = b.function.args
    with loop(b, b.udiv(width, I64(length))) as run:
        total = sum_of_lanes(b, load(b, cell(b, x, length, run), F32, length))
        b.store(total, address(b, out, run))
    b.ret_void()


def _dot(module: ir.Module, fmt: Format, unit: VectorUnit) -> None:
    """Emit `dot`. A run with one scale and offset gives `scale * sum(q * x) + offset * sum(x)`."""
    b, lanes, offsets = function(module, "dot", DOT), unit.lanes, offsets_per_block(fmt)
    packed, x, _, sums_of_x = b.function.args
    # Several sums in turn, so that no addition waits for the one before it.
    sums, of_offsets = [Sum(b, lanes) for _ in range(4)], Sum(b, offsets or 1)
    with each_block(b, fmt) as number:
        start = cell(b, packed, _block_bytes(fmt), number, kind=I8)
        prefetch_ahead(b, start, fmt)
        block = _BlockFloats(b, fmt, start, unit)
        run = block.size // block.scales.count if block.scales else lanes
        for total, first in zip(itertools.cycle(sums), range(0, block.size, run)):
            pair, *other_pairs = (
                (block.q(at), load(b, cell(b, x, block.size, number, at), F32, lanes))
                for at in range(first, first + run, lanes)
            )
            if block.scales:
                unscaled = b.fmul(*pair)
                for other in other_pairs:
                    unscaled = multiply_add(b, *other, unscaled)
                pair = (unscaled, block.spread(block.scales, first))
            total.add_product(*pair)
        if block.offsets:
            run_sums = load(b, cell(b, sums_of_x, offsets, number), F32, offsets)
            of_offsets.add_product(block.offsets.run(0, offsets), run_sums)
    halves = (b.fadd(left.value(), right.value()) for left, right in (sums[:2], sums[2:]))
    b.ret(b.fadd(sum_of_lanes(b, b.fadd(*halves)), sum_of_lanes(b, of_offsets.value())))


def format_module(fmt: Format, unit: VectorUnit) -> ir.Module:
    module = ir.Module()
    _dequantize(module, fmt, unit)
    _dot(module, fmt, unit)
    if offsets_per_block(fmt):
        _sum_runs(module, fmt)
    return module
