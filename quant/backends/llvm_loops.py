"""The llvm backend's loops, as LLVM modules.

Each format gets two functions over one row: `dequantize` and `dot`. Three drivers, shared by all
formats, run them over a matrix. Every thread calls a driver with the same job and claims ROWS
rows at a time until none are left.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from llvmlite import ir

from ..formats import Format
from .llvm_reader import (
    F32,
    I8,
    I32,
    I64,
    PTR,
    WIDTH,
    address,
    block_size,
    constant,
    load,
    shuffle,
    weights,
)

# A job is an array of these, 64 bits each. The first two are counters that start at 0.
JOB = (
    *("next_row", "next_thread", "function", "packed", "rows", "row_bytes", "width"),
    *("x", "tokens", "out", "scratch"),
)
_POINTERS = ("function", "packed", "x", "out", "scratch")

# STRIP rows times WIDTH tokens of sums fill 12 of AVX2's 16 registers.
STRIP, ROWS = 6, 24

_VECTOR = ir.VectorType(F32, WIDTH)
_DEQUANTIZE = ir.FunctionType(ir.VoidType(), [PTR, PTR, I64])
_DOT = ir.FunctionType(F32, [PTR, PTR, I64])


def _function(module: ir.Module, name: str, signature: ir.FunctionType) -> ir.IRBuilder:
    return ir.IRBuilder(ir.Function(module, signature, name).append_basic_block())


@contextmanager
def _loop(b: ir.IRBuilder, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    """`for i in range(0, stop, step)`, where stop is positive."""
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    i = b.phi(I64)
    i.add_incoming(I64(0), before)
    yield i
    following = b.add(i, I64(step))
    i.add_incoming(following, b.block)
    b.cbranch(b.icmp_signed("<", following, stop), body, after)
    b.position_at_end(after)


def _sums(b: ir.IRBuilder, count: int) -> list[ir.Value]:
    with b.goto_entry_block():
        sums = [b.alloca(_VECTOR) for _ in range(count)]
    for total in sums:
        b.store(constant(F32, [0.0] * WIDTH), total)
    return sums


def _accumulate(b: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value) -> None:
    product = b.fmul(left, right, flags=("contract",))
    b.store(b.fadd(b.load(total), product, flags=("contract",)), total)


def _row(b: ir.IRBuilder, fmt: Format) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Loop over a packed row: each vector of weights, and its place among the dense floats."""
    packed, dense, width = b.function.args
    packed.add_attribute("noalias")
    size = block_size(fmt)
    with _loop(b, b.udiv(width, I64(size))) as block:
        start = address(b, packed, b.mul(block, I64(size // fmt.size * fmt.nbytes)), I8)
        floats = address(b, dense, b.mul(block, I64(size)), F32)
        for i, vector in enumerate(weights(b, fmt, start)):
            yield vector, address(b, floats, i * WIDTH, F32)


def format_module(fmt: Format) -> ir.Module:
    module = ir.Module()
    b = _function(module, "dequantize", _DEQUANTIZE)
    for vector, place in _row(b, fmt):
        b.store(vector, place, align=4)
    b.ret_void()

    b = _function(module, "dot", _DOT)
    sums = _sums(b, 2)
    for i, (vector, place) in enumerate(_row(b, fmt)):
        _accumulate(b, sums[i % 2], vector, load(b, place, F32, WIDTH))
    total, count = b.fadd(*map(b.load, sums)), WIDTH
    while count := count // 2:
        total = b.fadd(shuffle(b, total, range(count)), shuffle(b, total, range(count, 2 * count)))
    b.ret(b.extract_element(total, I32(0)))
    return module


@contextmanager
def _driver(module: ir.Module, name: str) -> Iterator[tuple[ir.IRBuilder, SimpleNamespace]]:
    """The body runs once per claim, on the `job.count` rows from `job.first`."""
    b = _function(module, name, ir.FunctionType(ir.VoidType(), [PTR]))
    addresses = {field: address(b, b.function.args[0], i, I64) for i, field in enumerate(JOB)}
    job = SimpleNamespace(
        **{f: b.load(addresses[f], typ=PTR if f in _POINTERS else I64) for f in JOB[2:]}
    )
    job.thread = b.atomic_rmw("add", addresses["next_thread"], I64(1), "monotonic")
    claim, work, done = (b.append_basic_block() for _ in range(3))
    b.branch(claim)
    b.position_at_end(claim)
    job.first = b.atomic_rmw("add", addresses["next_row"], I64(ROWS), "monotonic")
    left = b.sub(job.rows, job.first)
    b.cbranch(b.icmp_signed(">", left, I64(0)), work, done)
    b.position_at_end(work)
    job.count = b.select(b.icmp_signed("<", left, I64(ROWS)), left, I64(ROWS))
    yield b, job
    b.branch(claim)
    b.position_at_end(done)
    b.ret_void()


def _call(
    b: ir.IRBuilder,
    job: SimpleNamespace,
    signature: ir.FunctionType,
    row: ir.Value,
    *args: ir.Value,
) -> ir.Value:
    function = b.inttoptr(b.ptrtoint(job.function, I64), ir.PointerType(signature))
    return b.call(function, [address(b, job.packed, b.mul(row, job.row_bytes), I8), *args])


def _cell(
    b: ir.IRBuilder, matrix: ir.Value, width: ir.Value, row: ir.Value, column: ir.Value
) -> ir.Value:
    return address(b, matrix, b.add(b.mul(row, width), column), F32)


def _strip(
    b: ir.IRBuilder, job: SimpleNamespace, tile: ir.Value, top: ir.Value, token: ir.Value
) -> None:
    """Multiply STRIP dequantized rows by WIDTH tokens, which `job.x` holds interleaved."""
    panel = _cell(b, job.x, job.width, token, I64(0))
    rows = [b.add(top, I64(i)) for i in range(STRIP)]
    starts = [_cell(b, tile, job.width, row, I64(0)) for row in rows]
    sums = _sums(b, STRIP)
    with _loop(b, job.width) as k:
        x = load(b, address(b, panel, k, _VECTOR), F32, WIDTH)
        for start, total in zip(starts, sums, strict=True):
            weight = load(b, address(b, start, k, F32), F32, 1)
            _accumulate(b, total, shuffle(b, weight, [0] * WIDTH), x)
    for row, total in zip(rows, sums, strict=True):
        with b.if_then(b.icmp_signed("<", row, job.count)):
            for i in range(WIDTH):
                place = _cell(b, job.out, job.rows, b.add(token, I64(i)), b.add(job.first, row))
                b.store(b.extract_element(b.load(total), I32(i)), place)


def driver_module() -> ir.Module:
    module = ir.Module()
    with _driver(module, "dequantize") as (b, job):
        out = _cell(b, job.out, job.width, job.first, I64(0))
        _call(b, job, _DEQUANTIZE, job.first, out, b.mul(job.count, job.width))

    with (
        _driver(module, "dot") as (b, job),
        _loop(b, job.count) as i,
        _loop(b, job.tokens) as token,
    ):
        row, x = b.add(job.first, i), _cell(b, job.x, job.width, token, I64(0))
        b.store(_call(b, job, _DOT, row, x, job.width), _cell(b, job.out, job.rows, token, row))

    with _driver(module, "matmul") as (b, job):
        tile = _cell(b, job.scratch, job.width, b.mul(job.thread, I64(ROWS)), I64(0))
        _call(b, job, _DEQUANTIZE, job.first, tile, b.mul(job.count, job.width))
        with _loop(b, job.tokens, WIDTH) as token, _loop(b, job.count, STRIP) as top:
            _strip(b, job, tile, top, token)
    return module
