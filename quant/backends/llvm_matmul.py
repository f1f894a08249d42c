"""The llvm backend's matmul for more than a few tokens, as two drivers.

`interleave` lays out `x` so that a vector holds several tokens. `matmul` then dequantizes a strip
of rows into the first-level cache, DEPTH columns at a time, and multiplies it by all the tokens.
The innermost loop is a tile: a few rows by a few vectors of tokens, summed in registers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from llvmlite import ir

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
    broadcast,
    cell,
    function,
    load,
    loop,
    prefetch,
    round_up,
    smaller,
    sum_of_lanes,
    zeros,
)
from .llvm_drivers import DriverJob, call, driver, packed_row
from .llvm_processors import VectorUnit
from .llvm_rows import CONVERT

# Whole blocks in any format.
DEPTH = 256
# A dequantized row is a cache line longer, or all rows would compete for the same sets of lines.
_STRIDE = DEPTH + 16
# The most tokens for one job. DEPTH columns of them stay in the second-level cache.
MOST_TOKENS = 256
# Every width is a multiple of these columns.
_LEAST_WIDTH = 32


@dataclass(frozen=True)
class Tiling:
    """A layout in which a vector holds `tokens` tokens, with as many columns of each as fit."""

    unit: VectorUnit
    tokens: int

    @property
    def columns(self) -> int:
        return self.unit.lanes // self.tokens

    @property
    def panel(self) -> int:
        """The tokens in the widest tile."""
        return self.unit.vectors * self.tokens

    def padded(self, tokens: int) -> int:
        return tokens + -tokens % self.tokens

    def scratch_size(self, claim: int, tokens: int) -> int:
        """Count the floats that a thread needs: a strip, and the sums of its claim's rows."""
        sums = claim * self.padded(tokens) * self.columns
        return self.unit.sums * _STRIDE + sums + -sums % 16


def tiling_for(unit: VectorUnit, tokens: int) -> Tiling:
    """Choose a tiling. Four tokens to a vector waste fewer lanes, but have more sums to store."""
    narrow, wide = Tiling(unit, 4), Tiling(unit, unit.lanes)
    is_wasteful = tokens <= unit.lanes or wide.padded(tokens) > 1.1 * narrow.padded(tokens)
    return narrow if is_wasteful else wide


def _interleave(module: ir.Module, tiling: Tiling) -> None:
    """Emit the driver that lays each panel of tokens out as [width / columns, tokens, columns].

    A claim is one panel. The last has only the vectors that it needs, and its spare lanes repeat
    the last token.
    """
    with driver(module, "interleave") as (b, job):
        tokens = round_up(b, job.count, tiling.tokens)
        panel, last = cell(b, job.out, job.width, job.first), b.sub(job.total, I64(1))
        with loop(b, job.width, _LEAST_WIDTH) as column, loop(b, tokens) as token:
            source = cell(b, job.x, job.width, smaller(b, b.add(job.first, token), last), column)
            target = cell(b, panel, tokens, column, b.mul(token, I64(tiling.columns)))
            for at in range(0, _LEAST_WIDTH, tiling.columns):
                values = load(b, address(b, source, at), F32, tiling.columns)
                b.store(values, cell(b, target, tokens, at), align=4)


def _tiles(module: ir.Module, tiling: Tiling, vectors: int) -> ir.Function:
    """Emit a function that adds `strip @ panel` to the sums, for a panel of this many vectors."""
    b = function(module, f"tiles{vectors}", ir.FunctionType(VOID, [PTR, PTR, I64, PTR, I64]))
    b.function.attributes.add("noinline")  # So that it has every register to itself.
    strip, panel, depth, all_sums, sums_width = b.function.args
    rows, lanes, step = tiling.unit.sums // vectors, tiling.unit.lanes, tiling.columns
    # Unrolled any further, LLVM keeps some of the sums on the stack.
    turns = 1 if vectors == 1 else 4
    with loop(b, tiling.unit.sums, rows) as top:
        sums = [[Sum(b, lanes) for _ in range(vectors)] for _ in range(rows)]
        with loop(b, depth, turns * step) as first:
            weights = cell(b, strip, _STRIDE, top, first)
            xs = cell(b, panel, vectors * tiling.tokens, first)
            for turn in range(turns):
                barrier(b)  # LLVM would load ahead, and run out of registers.
                places = (address(b, xs, (turn * vectors + v) * lanes) for v in range(vectors))
                x = [load(b, place, F32, lanes) for place in places]
                for row, row_sums in enumerate(sums):
                    weight = broadcast(b, cell(b, weights, _STRIDE, row, turn * step), step, lanes)
                    for total, vector in zip(row_sums, x, strict=True):
                        total.add_product(weight, vector)
        for row, row_sums in enumerate(sums):
            for v, total in enumerate(row_sums):
                place = cell(b, all_sums, sums_width, b.add(top, I64(row)), v * lanes)
                b.store(b.fadd(load(b, place, F32, lanes), total.value()), place, align=4)
    b.ret_void()
    return b.function


@contextlib.contextmanager
def each_strip(
    b: ir.IRBuilder, job: DriverJob, strip: ir.Value, rows: int, stride: int
) -> Iterator[tuple[ir.Value, ir.Value, ir.Value]]:
    """Loop over a claim's weights, which the job's function puts into `rows` by `stride` floats.

    Yield each strip's first row, counted from the claim's, its first column and its depth. Past the
    weight's last row, that one repeats.
    """
    with loop(b, job.width, DEPTH) as column, loop(b, job.count, rows) as top:
        depth = smaller(b, b.sub(job.width, column), DEPTH)
        skipped, size = (b.udiv(b.mul(n, job.row_bytes), job.width) for n in (column, depth))
        first, last = b.add(job.first, top), b.sub(job.total, I64(1))
        with loop(b, rows) as i:
            packed = address(b, packed_row(b, job, smaller(b, b.add(first, i), last)), skipped, I8)
            # The processor cannot foresee reads that jump from row to row. This is the row's next
            # part, but for the line that it shares with this one.
            following = address(b, packed, b.add(size, I64(CACHE_LINE - 1)), I8)
            with loop(b, size, CACHE_LINE) as line:
                prefetch(b, address(b, following, line, I8))
            call(b, job, CONVERT, packed, cell(b, strip, stride, i), depth)
        yield top, column, depth


class _Claim:
    """The work on the rows that a thread has claimed."""

    def __init__(self, b: ir.IRBuilder, job: DriverJob, tiling: Tiling) -> None:
        self.b, self.job, self.tiling = b, job, tiling
        self.padded_tokens = round_up(b, job.tokens, tiling.tokens)
        self.strip = cell(b, job.scratch, job.scratch_size, job.thread)
        # These are [rows, tokens, columns].
        self.sums = address(b, self.strip, tiling.unit.sums * _STRIDE)
        self.sums_width = b.mul(self.padded_tokens, I64(tiling.columns))

    def _sum(self, row: ir.Value, token: ir.Value) -> ir.Value:
        lane = self.b.mul(token, I64(self.tiling.columns))
        return cell(self.b, self.sums, self.sums_width, row, lane)

    def clear_sums(self) -> None:
        b, lanes = self.b, self.tiling.unit.lanes
        with loop(b, b.mul(self.job.claim, self.sums_width), lanes) as at:
            b.store(zeros(F32, lanes), address(b, self.sums, at), align=4)
            barrier(b)  # LLVM would call memset, which not every system lets it find.

    def multiply_strip(
        self, tiles: dict[int, ir.Function], top: ir.Value, column: ir.Value, depth: ir.Value
    ) -> None:
        b, job, tiling = self.b, self.job, self.tiling
        with loop(b, self.padded_tokens, tiling.panel) as token:
            tokens = smaller(b, b.sub(self.padded_tokens, token), tiling.panel)
            panel = cell(b, job.x, job.width, token, b.mul(column, tokens))
            arguments = [self.strip, panel, depth, self._sum(top, token), self.sums_width]
            for vectors, function_for_panel in tiles.items():
                with b.if_then(b.icmp_signed("==", tokens, I64(vectors * tiling.tokens))):
                    b.call(function_for_panel, arguments)

    def store_sums(self) -> None:
        b, job = self.b, self.job
        with loop(b, job.tokens) as token, loop(b, job.count) as row:
            total = sum_of_lanes(b, load(b, self._sum(row, token), F32, self.tiling.columns))
            b.store(total, cell(b, job.out, job.total, token, b.add(job.first, row)))


def _matmul(module: ir.Module, tiling: Tiling) -> None:
    """Emit the matmul's driver. A claim must be whole strips, of `unit.sums` rows each."""
    unit = tiling.unit
    tiles = {vectors: _tiles(module, tiling, vectors) for vectors in range(1, unit.vectors + 1)}
    with driver(module, "matmul") as (b, job):
        claim = _Claim(b, job, tiling)
        claim.clear_sums()
        with each_strip(b, job, claim.strip, unit.sums, _STRIDE) as (top, column, depth):
            claim.multiply_strip(tiles, top, column, depth)
        claim.store_sums()


def matmul_drivers(tiling: Tiling) -> ir.Module:
    module = ir.Module()
    _interleave(module, tiling)
    _matmul(module, tiling)
    return module
