"""The integer kernels' matmul for more than a few tokens, as two drivers.

`round` rounds `x` in groups of as many tokens as a vector has lanes. `matmul` then unpacks a strip
of rows into the first-level cache, DEPTH columns at a time, and multiplies it by all the groups.
The innermost loop is a tile: one run of a few rows by a few groups, summed in registers.

A group is a list of vectors for each run. Each of the first has four columns of every token. Then
come the tokens' scales, and what the tile needs of their sums: see `_Runs`.
"""

from __future__ import annotations

from llvmlite import ir

from ..backends.llvm_builder import (
    F32,
    I8,
    I32,
    I64,
    PTR,
    VOID,
    address,
    barrier,
    broadcast,
    cell,
    function,
    load,
    loop,
    multiply_add,
    round_up,
    shuffle,
    smaller,
    transposed,
    zeros,
)
from ..backends.llvm_drivers import DriverJob, driver
from ..backends.llvm_matmul import each_strip
from .instructions import IntegerSum
from .layout import Layout
from .rounding import round_run
from .rows import OFFSETS_AT, SCALES_AT, UNPACKED_BYTES

# The rows that are unpacked together: whole tiles on every unit.
STRIP = 24
# Whole strips, and whole vectors on every unit.
CLAIM_STEP = 48
# The most rows in a claim. Their sums must stay in the second-level cache.
LARGEST_CLAIM = 192
# A group has room for a few more, or all groups would compete for the same sets of cache lines.
_ROWS_OF_SUMS = LARGEST_CLAIM + 8


class _Runs:
    """Where each vector of a group's run lies, counted in vectors.

    starts: the sums of products begin as these, which takes the quants' shift back out.
    sums: the sums of the rounded activations, as floats. They multiply the offsets.
    """

    def __init__(self, layout: Layout) -> None:
        self.scales = layout.run // 4
        self.starts = self.scales + 1
        self.sums = self.starts + bool(layout.shift)
        self.length = self.sums + layout.has_offsets


def rounded_size(layout: Layout, tokens: int, width: int) -> int:
    """Count the 32-bit words that rounded tokens take."""
    return (tokens + -tokens % layout.unit.lanes) * width // layout.run * _Runs(layout).length


def scratch_size(layout: Layout, tokens: int) -> int:
    """Count the floats that a thread needs: a strip, and the sums of its claim's rows."""
    return STRIP * UNPACKED_BYTES // 4 + _ROWS_OF_SUMS * (tokens + -tokens % layout.unit.lanes)


def _group_size(b: ir.IRBuilder, job: DriverJob, layout: Layout) -> ir.Value:
    words = _Runs(layout).length * layout.unit.lanes
    return b.mul(b.udiv(job.width, I64(layout.run)), I64(words))


def _round(module: ir.Module, layout: Layout) -> None:
    """Emit the driver that rounds. A claim is a group, whose spare lanes repeat the last token."""
    lanes, runs = layout.unit.lanes, _Runs(layout)
    with driver(module, "round") as (b, job):
        number, last = b.udiv(job.first, I64(lanes)), b.sub(job.total, I64(1))
        group = cell(b, job.rounded, _group_size(b, job, layout), number)
        with loop(b, b.udiv(job.width, I64(layout.run))) as run, loop(b, lanes) as lane:
            token, column = smaller(b, b.add(job.first, lane), last), b.mul(run, I64(layout.run))
            rounded = round_run(b, cell(b, job.x, job.width, token, column), layout.run)
            quads = b.bitcast(rounded.values, ir.VectorType(I32, runs.scales))
            words = [*(b.extract_element(quads, I32(i)) for i in range(runs.scales)), rounded.scale]
            if layout.shift:
                words.append(b.mul(rounded.total, I32(-layout.shift)))
            if layout.has_offsets:
                words.append(b.fmul(b.sitofp(rounded.total, F32), rounded.scale))
            for i, word in enumerate(words):
                b.store(word, address(b, cell(b, group, runs.length * lanes, run, lane), i * lanes))


def _tiles(module: ir.Module, layout: Layout, vectors: int) -> ir.Function:
    """Emit a function that adds a strip's products with so many groups to their sums."""
    signature = ir.FunctionType(VOID, [PTR, PTR, I64, I64, PTR])
    b = function(module, f"tiles{vectors}", signature)
    b.function.attributes.add("noinline")  # So that it has every register to itself.
    strip, groups, group_size, depth, all_sums = b.function.args
    unit, runs = layout.unit, _Runs(layout)
    lanes, floats = unit.lanes, ir.VectorType(F32, unit.lanes)
    with loop(b, STRIP, unit.rows) as top, loop(b, b.udiv(depth, I64(layout.run))) as run:
        first_row = cell(b, strip, UNPACKED_BYTES, top, kind=I8)
        rows = [address(b, first_row, row * UNPACKED_BYTES, I8) for row in range(unit.rows)]
        first_run = cell(b, groups, runs.length * lanes, run)
        xs = [cell(b, first_run, group_size, v) for v in range(vectors)]

        def vector(x: ir.Value, at: int, kind: ir.Type) -> ir.Value:
            return load(b, address(b, x, at * lanes), kind, lanes)

        def of_run(row: ir.Value, at: int) -> ir.Value:
            return broadcast(b, address(b, address(b, row, at, I8), run), 1, lanes)

        starts = [vector(x, runs.starts, I32) if layout.shift else zeros(I32, lanes) for x in xs]
        sums = [[IntegerSum(b, unit, layout.span, start) for start in starts] for _ in rows]
        for step in range(runs.scales):
            barrier(b)  # LLVM would load ahead, and run out of registers.
            values = [load(b, address(b, x, step * lanes), I8, 4 * lanes) for x in xs]
            for row, row_sums in zip(rows, sums, strict=True):
                quad = load(b, cell(b, row, runs.scales, run, step), I32, 1)
                q = b.bitcast(shuffle(b, quad, [0] * lanes), values[0].type)
                for products, x in zip(row_sums, values, strict=True):
                    products.add_products(q, x)
        barrier(b)
        x_scales = [vector(x, runs.scales, F32) for x in xs]
        x_sums = [vector(x, runs.sums, F32) for x in xs] if layout.has_offsets else []
        tile = cell(b, all_sums, lanes, top)
        for i, (row, row_sums) in enumerate(zip(rows, sums, strict=True)):
            scale, offset = of_run(row, SCALES_AT), of_run(row, OFFSETS_AT)
            for v, products in enumerate(row_sums):
                place = address(b, tile, (v * _ROWS_OF_SUMS + i) * lanes)
                total = load(b, place, F32, lanes)
                if layout.has_offsets:
                    total = multiply_add(b, offset, x_sums[v], total)
                unscaled = b.sitofp(products.value(), floats)
                total = multiply_add(b, unscaled, b.fmul(scale, x_scales[v]), total)
                b.store(total, place, align=4)
    b.ret_void()
    return b.function


class _IntegerClaim:
    """The work on the rows that a thread has claimed."""

    def __init__(self, b: ir.IRBuilder, job: DriverJob, layout: Layout) -> None:
        self.b, self.job, self.layout, self.lanes = b, job, layout, layout.unit.lanes
        self.groups = b.udiv(round_up(b, job.tokens, self.lanes), I64(self.lanes))
        self.strip = cell(b, job.scratch, job.scratch_size, job.thread)
        # These are [groups, rows, lanes].
        self.sums = address(b, self.strip, STRIP * UNPACKED_BYTES, I8)

    def _sums(self, group: ir.Value, row: ir.Value) -> ir.Value:
        first = self.b.mul(row, I64(self.lanes))
        return cell(self.b, self.sums, _ROWS_OF_SUMS * self.lanes, group, first)

    def start_sums(self) -> None:
        """Set each sum to its row's bias, or to 0 if the job has none."""
        b, job, lanes = self.b, self.job, self.lanes
        last, has_bias = b.sub(job.total, I64(1)), b.icmp_unsigned("!=", job.bias, PTR(None))
        with loop(b, self.groups) as group, loop(b, job.claim) as row:
            b.store(zeros(F32, lanes), self._sums(group, row), align=4)
            barrier(b)  # LLVM would call memset, which not every system lets it find.
            with b.if_then(has_bias):
                bias = address(b, job.bias, smaller(b, b.add(job.first, row), last))
                b.store(broadcast(b, bias, 1, lanes), self._sums(group, row), align=4)

    def multiply_strip(
        self, tiles: dict[int, ir.Function], top: ir.Value, column: ir.Value, depth: ir.Value
    ) -> None:
        b, job, layout = self.b, self.job, self.layout
        size = _group_size(b, job, layout)
        skipped = b.mul(b.udiv(column, I64(layout.run)), I64(_Runs(layout).length * self.lanes))
        with loop(b, self.groups, layout.unit.vectors) as group:
            count = smaller(b, b.sub(self.groups, group), layout.unit.vectors)
            groups, sums = cell(b, job.rounded, size, group, skipped), self._sums(group, top)
            for vectors, function_for_groups in tiles.items():
                with b.if_then(b.icmp_signed("==", count, I64(vectors))):
                    b.call(function_for_groups, [self.strip, groups, size, depth, sums])

    def store_sums(self) -> None:
        """Store the sums as [tokens, rows]: whole squares of them at once, and the rest singly."""
        b, job, lanes = self.b, self.job, self.lanes
        with loop(b, self.groups) as group, loop(b, job.count, lanes) as top:
            first_token, sums = b.mul(group, I64(lanes)), self._sums(group, top)
            out = cell(b, job.out, job.total, first_token, b.add(job.first, top))
            tokens = smaller(b, b.sub(job.tokens, first_token), lanes)
            rows = smaller(b, b.sub(job.count, top), lanes)
            is_whole = b.icmp_signed("==", b.add(tokens, rows), I64(2 * lanes))
            with b.if_else(is_whole) as (whole, part):
                with whole:
                    square = [
                        load(b, address(b, sums, i * lanes), F32, lanes) for i in range(lanes)
                    ]
                    for token, values in enumerate(transposed(b, square)):
                        b.store(values, cell(b, out, job.total, token), align=4)
                with part, loop(b, tokens) as token, loop(b, rows) as row:
                    total = b.load(cell(b, sums, lanes, row, token), typ=F32)
                    b.store(total, cell(b, out, job.total, token, row))


def _matmul(module: ir.Module, layout: Layout) -> None:
    """Emit the matmul's driver. A claim must be a multiple of CLAIM_STEP."""
    tiles = {count: _tiles(module, layout, count) for count in range(1, layout.unit.vectors + 1)}
    with driver(module, "matmul") as (b, job):
        claim = _IntegerClaim(b, job, layout)
        claim.start_sums()
        with each_strip(b, job, claim.strip, STRIP, UNPACKED_BYTES // 4) as (top, column, depth):
            claim.multiply_strip(tiles, top, column, depth)
        claim.store_sums()


def tile_drivers(layout: Layout) -> ir.Module:
    module = ir.Module()
    _round(module, layout)
    _matmul(module, layout)
    return module
