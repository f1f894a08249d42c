"""Loops, addresses and vectors, on top of llvmlite's `IRBuilder`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, PTR, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()

CACHE_LINE = 64

# A 64-bit integer, which is known now or only as the code runs.
Number: TypeAlias = ir.Value | int


def number(value: Number) -> ir.Value:
    return I64(value) if isinstance(value, int) else value


def function(module: ir.Module, name: str, signature: ir.FunctionType) -> ir.IRBuilder:
    return ir.IRBuilder(ir.Function(module, signature, name).append_basic_block())


@contextmanager
def loop(b: ir.IRBuilder, stop: Number, step: Number = 1) -> Iterator[ir.Value]:
    """Emit `for i in range(0, stop, step)`, where stop is positive."""
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    i = b.phi(I64)
    i.add_incoming(I64(0), before)
    yield i
    following = b.add(i, number(step))
    i.add_incoming(following, b.block)
    b.cbranch(b.icmp_signed("<", following, number(stop)), body, after)
    b.position_at_end(after)


def smaller(b: ir.IRBuilder, left: Number, right: Number) -> ir.Value:
    left, right = number(left), number(right)
    return b.select(b.icmp_signed("<", left, right), left, right)


def constant(kind: ir.Type, values: Sequence[float]) -> ir.Constant:
    return ir.Constant(ir.VectorType(kind, len(values)), list(values))


def shuffle(b: ir.IRBuilder, vector: ir.Value, picks: Sequence[int]) -> ir.Value:
    return b.shuffle_vector(vector, vector, constant(I32, picks))


def address(b: ir.IRBuilder, base: ir.Value, index: Number, kind: ir.Type = F32) -> ir.Value:
    return b.gep(base, [number(index)], source_etype=kind)


def cell(
    b: ir.IRBuilder,
    matrix: ir.Value,
    width: Number,
    row: Number,
    column: Number = 0,
    kind: ir.Type = F32,
) -> ir.Value:
    return address(b, matrix, b.add(b.mul(number(row), number(width)), number(column)), kind)


def load(b: ir.IRBuilder, pointer: ir.Value, kind: ir.Type, count: int) -> ir.Value:
    return b.load(pointer, typ=ir.VectorType(kind, count), align=1)


def zeros(kind: ir.Type, count: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(kind, count), None)


def broadcast(b: ir.IRBuilder, pointer: ir.Value, count: int, lanes: int) -> ir.Value:
    """Load the `count` floats at `pointer`, repeated to fill a vector."""
    return shuffle(b, load(b, pointer, F32, count), [lane % count for lane in range(lanes)])


def splat(b: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    return shuffle(b, b.bitcast(value, ir.VectorType(value.type, 1)), [0] * lanes)


def reduce_lanes(
    b: ir.IRBuilder, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]
) -> ir.Value:
    count = vector.type.count
    while count := count // 2:
        vector = combine(*(shuffle(b, vector, range(at, at + count)) for at in (0, count)))
    return b.extract_element(vector, I32(0))


def sum_of_lanes(b: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return reduce_lanes(b, vector, b.fadd)


def transposed(b: ir.IRBuilder, rows: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Transpose a square of vectors, by interleaving its two halves once for each doubling."""
    count, half = len(rows), len(rows) // 2
    zips = [
        constant(I32, [at + lane // 2 + lane % 2 * count for lane in range(count)])
        for at in (0, half)
    ]
    for _ in range(half.bit_length()):
        rows = [b.shuffle_vector(rows[i], rows[half + i], z) for i in range(half) for z in zips]
    return rows


def round_up(b: ir.IRBuilder, value: ir.Value, multiple: int) -> ir.Value:
    return b.mul(b.udiv(b.add(value, I64(multiple - 1)), I64(multiple)), I64(multiple))


def multiply_add(b: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    return b.fadd(b.fmul(left, right, flags=("contract",)), addend, flags=("contract",))


def intrinsic(b: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, signature, name), arguments)


def barrier(b: ir.IRBuilder, *pointers: ir.Value) -> None:
    """Stop LLVM from moving loads across this place, or knowing what the pointers point to."""
    signature = ir.FunctionType(VOID, [PTR] * len(pointers))
    b.asm(signature, "", "r," * len(pointers) + "~{memory}", pointers, side_effect=True)


def prefetch(b: ir.IRBuilder, pointer: ir.Value) -> None:
    """Start reading a line into the cache. It is no fault if the address is not mapped."""
    for_reading, keep_in_every_level, data = I32(0), I32(3), I32(1)
    intrinsic(b, "llvm.prefetch.p0", VOID, pointer, for_reading, keep_in_every_level, data)


class Sum:
    """A vector of floats that a loop adds to. LLVM keeps it in a register."""

    def __init__(self, b: ir.IRBuilder, lanes: int) -> None:
        with b.goto_entry_block():
            self.place = b.alloca(ir.VectorType(F32, lanes))
        self.b = b
        b.store(zeros(F32, lanes), self.place)

    def add_product(self, left: ir.Value, right: ir.Value) -> None:
        self.b.store(multiply_add(self.b, left, right, self.value()), self.place)

    def value(self) -> ir.Value:
        return self.b.load(self.place)
