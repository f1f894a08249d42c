"""The functions that the integer kernels compile for each format. They work on a row of weights.

`unpack(packed, out, width)` stores up to DEPTH quants as bytes, with each run's scale and offset.
Where the tiles' layout is folded, it is given one block, and folds that.

`dot(packed, x, width, per_run)` multiplies the packed bytes by one token. `x` is the token's bytes,
and `per_run` has the scale of each of its runs, and then the sum of each.
"""

from __future__ import annotations

from dataclasses import replace

from llvmlite import ir

from ..backends.llvm_builder import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Sum,
    address,
    cell,
    constant,
    function,
    load,
    multiply_add,
    shuffle,
    splat,
    sum_of_lanes,
    zeros,
)
from ..backends.llvm_matmul import DEPTH
from ..backends.llvm_reader import LlvmVector, read_block
from ..backends.llvm_rows import CONVERT, DOT, each_block, prefetch_ahead
from ..formats import Format
from .instructions import IntegerSum, IntegerUnit
from .layout import FOLDED_RUN, LONGEST_RUN, Layout, own_layout, quant_range, tile_layout
from .rounding import largest_magnitude, nearest_integers

# Where the parts of an unpacked row begin, and its length, in bytes.
SCALES_AT, OFFSETS_AT, UNPACKED_BYTES = DEPTH, DEPTH + 64, DEPTH + 128


# A folded block's largest magnitude. The rest of a byte's range is for the fixed point's error.
_LARGEST_FOLDED = 126


class _BlockBytes:
    """The block at one address: its quants as bytes, and a scale and an offset for each run."""

    def __init__(self, b: ir.IRBuilder, fmt: Format, start: ir.Value, layout: Layout) -> None:
        self.b, self.runs = b, fmt.size // layout.run
        q, scales, self.offsets = read_block(b, fmt, start, layout.unit.floats)
        assert scales
        self.q, self.scales = q.converted(I8, "trunc") + layout.shift, scales

    def spread(self, values: LlvmVector, lanes: int) -> ir.Value:
        """Return the scales or the offsets, each repeated so that they fill these lanes."""
        picks = [lane * values.count // lanes for lane in range(lanes)]
        if values.count == 1:  # Widened as it is loaded, it costs no shuffle.
            return values.emit(tuple(picks))
        return shuffle(self.b, values.run(0, values.count), picks)


def _unpack(module: ir.Module, fmt: Format, layout: Layout) -> None:
    b = function(module, "unpack", CONVERT)
    packed, out, _ = b.function.args
    with each_block(b, fmt) as number:
        block = _BlockBytes(b, fmt, cell(b, packed, fmt.nbytes, number, kind=I8), layout)
        for first in range(0, fmt.size, LONGEST_RUN):
            b.store(
                block.q.run(first, LONGEST_RUN), cell(b, out, fmt.size, number, first, I8), align=1
            )
        for at, values in ((SCALES_AT, block.scales), (OFFSETS_AT, block.offsets)):
            if values:
                place = cell(b, address(b, out, at, I8), block.runs, number)
                b.store(block.spread(values, block.runs), place, align=4)
    b.ret_void()


def _fold(module: ir.Module, fmt: Format, layout: Layout) -> None:
    """Emit an `unpack` that rounds one block to bytes with one scale.

    Each byte is the high half of `q * scale + offset` in 16-bit fixed point.
    """
    b, own = function(module, "unpack", CONVERT), replace(own_layout(fmt, layout.unit), shift=0)
    packed, out, _ = b.function.args
    packed.add_attribute("noalias")
    block = _BlockBytes(b, fmt, packed, own)
    runs, step = block.runs, 2 * layout.unit.lanes
    scales = block.spread(block.scales, runs)
    offsets = block.spread(block.offsets, runs) if block.offsets else zeros(F32, runs)
    ends = (multiply_add(b, scales, constant(F32, [q] * runs), offsets) for q in quant_range(fmt))
    largest = largest_magnitude(b, *ends)
    scale = splat(b, b.fmul(largest, F32(1 / _LARGEST_FOLDED)), fmt.size // layout.run)
    b.store(scale, address(b, out, SCALES_AT, I8), align=4)
    factor = splat(b, b.fdiv(F32(256 * _LARGEST_FOLDED), largest), runs)
    multipliers, addends = (nearest_integers(b, b.fmul(v, factor)) for v in (scales, offsets))
    addends = b.add(addends, constant(I32, [256 * layout.shift + 128] * runs))
    multipliers, addends = (b.trunc(v, ir.VectorType(I16, runs)) for v in (multipliers, addends))

    def fixed_point(first: int) -> ir.Value:
        at, count = first - first % LONGEST_RUN, LONGEST_RUN
        q = shuffle(b, block.q.run(at, count), range(first - at, first - at + step))
        picks = [(first + lane) // own.run for lane in range(step)]
        product = b.mul(b.sext(q, ir.VectorType(I16, step)), shuffle(b, multipliers, picks))
        return b.bitcast(b.add(product, shuffle(b, addends, picks)), ir.VectorType(I8, 2 * step))

    for first in range(0, fmt.size, 2 * step):
        halves = fixed_point(first), fixed_point(first + step)
        high_bytes = b.shuffle_vector(*halves, constant(I32, range(1, 4 * step, 2)))
        b.store(high_bytes, address(b, out, first, I8), align=1)
    b.ret_void()


def _dot(module: ir.Module, fmt: Format, layout: Layout) -> None:
    b, unit, runs = function(module, "dot", DOT), layout.unit, fmt.size // layout.run
    packed, x, width, x_scales = b.function.args
    x_sums = address(b, x_scales, b.udiv(width, I64(layout.run)))
    step = min(4 * unit.lanes, fmt.size)
    # What belongs to a run is repeated, if a block has too few runs to fill a vector.
    lanes, wide = step // 4, max(runs, min(8, step // 4))
    products, of_offsets, of_shift = (_SumInTurns(b, count) for count in (lanes, wide, wide))
    with each_block(b, fmt) as number:

        def of_token(per_run: ir.Value) -> ir.Value:
            values = load(b, cell(b, per_run, runs, number), F32, runs)
            return shuffle(b, values, [lane * runs // wide for lane in range(wide)])

        start = cell(b, packed, fmt.nbytes, number, kind=I8)
        prefetch_ahead(b, start, fmt)
        block = _BlockBytes(b, fmt, start, layout)
        scales = block.spread(block.scales, wide)
        both_scales = b.fmul(scales, of_token(x_scales))
        for first in range(0, fmt.size, step):
            integers = IntegerSum(b, unit, layout.span, zeros(I32, lanes))
            activations = load(b, cell(b, x, fmt.size, number, first, I8), I8, step)
            integers.add_products(block.q.run(first, step), activations)
            picks = [(first + 4 * lane) * wide // fmt.size for lane in range(lanes)]
            floats = b.sitofp(integers.value(), ir.VectorType(F32, lanes))
            products.add_product(floats, shuffle(b, both_scales, picks))
        if block.offsets:
            of_offsets.add_product(block.spread(block.offsets, wide), of_token(x_sums))
        if layout.shift:
            of_shift.add_product(scales, of_token(x_sums))
    of_sums = b.fsub(of_offsets.value(), b.fmul(of_shift.value(), F32(layout.shift)))
    b.ret(b.fadd(products.value(), b.fmul(of_sums, F32(runs / wide))))


class _SumInTurns:
    """Two sums of products that take turns, so that no addition waits for the one before it."""

    def __init__(self, b: ir.IRBuilder, lanes: int) -> None:
        self.b, self.next, self.other = b, Sum(b, lanes), Sum(b, lanes)

    def add_product(self, left: ir.Value, right: ir.Value) -> None:
        total = multiply_add(self.b, left, right, self.next.value())
        self.b.store(self.other.value(), self.next.place)
        self.b.store(total, self.other.place)

    def value(self) -> ir.Value:
        return sum_of_lanes(self.b, self.b.fadd(self.next.value(), self.other.value()))


def format_module(fmt: Format, unit: IntegerUnit) -> ir.Module:
    module, of_tiles = ir.Module(), tile_layout(fmt, unit)
    (_fold if of_tiles.run == FOLDED_RUN else _unpack)(module, fmt, of_tiles)
    _dot(module, fmt, own_layout(fmt, unit))
    return module
