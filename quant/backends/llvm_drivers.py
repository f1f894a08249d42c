"""The llvm backend's loops over the rows of a weight, which all formats share.

Every thread calls a driver with the same job, and claims a part of the work at a time until none is
left. A format comes in as the address of one of its functions from `llvm_rows.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from llvmlite import ir

from .llvm_builder import I8, I64, PTR, VOID, address, cell, function, loop, smaller
from .llvm_rows import CONVERT, DOT

# A job is an array of these, 64 bits each. The first two are counters that start at 0.
JOB_FIELDS = (
    *("next_claim", "next_thread", "total", "claim", "function", "packed", "row_bytes", "width"),
    *("x", "tokens", "sums_of_x", "sums_width", "out", "scratch", "scratch_size"),
    *("bias", "rounded"),
)
_POINTERS = ("function", "packed", "x", "sums_of_x", "out", "scratch", "bias", "rounded")

# The job's fields as LLVM values, inside a driver.
DriverJob = SimpleNamespace


@contextmanager
def driver(
    module: ir.Module, name: str, prepare: Callable[[ir.IRBuilder, DriverJob], None] | None = None
) -> Iterator[tuple[ir.IRBuilder, DriverJob]]:
    """Emit a function that claims work until none is left.

    The body runs once per claim, on `job.count` of the `job.total` items, from `job.first`.
    `prepare` emits what each thread does once, before that.
    """
    b = function(module, name, ir.FunctionType(VOID, [PTR]))
    addresses = {
        field: address(b, b.function.args[0], i, I64) for i, field in enumerate(JOB_FIELDS)
    }
    job = DriverJob(
        **{f: b.load(addresses[f], typ=PTR if f in _POINTERS else I64) for f in JOB_FIELDS[2:]}
    )
    job.thread = b.atomic_rmw("add", addresses["next_thread"], I64(1), "monotonic")
    if prepare:
        prepare(b, job)
    claim, work, done = (b.append_basic_block() for _ in range(3))
    b.branch(claim)
    b.position_at_end(claim)
    job.first = b.atomic_rmw("add", addresses["next_claim"], job.claim, "monotonic")
    left = b.sub(job.total, job.first)
    b.cbranch(b.icmp_signed(">", left, I64(0)), work, done)
    b.position_at_end(work)
    job.count = smaller(b, left, job.claim)
    yield b, job
    b.branch(claim)
    b.position_at_end(done)
    b.ret_void()


def call(b: ir.IRBuilder, job: DriverJob, signature: ir.FunctionType, *args: ir.Value) -> ir.Value:
    return b.call(b.inttoptr(b.ptrtoint(job.function, I64), ir.PointerType(signature)), args)


def packed_row(b: ir.IRBuilder, job: DriverJob, row: ir.Value) -> ir.Value:
    return cell(b, job.packed, job.row_bytes, row, kind=I8)


def row_drivers() -> ir.Module:
    module = ir.Module()
    with driver(module, "dequantize") as (b, job):
        packed, out = packed_row(b, job, job.first), cell(b, job.out, job.width, job.first)
        call(b, job, CONVERT, packed, out, b.mul(job.count, job.width))

    with driver(module, "dot") as (b, job), loop(b, job.count) as i, loop(b, job.tokens) as token:
        row, x = b.add(job.first, i), cell(b, job.x, job.width, token)
        sums_of_x = cell(b, job.sums_of_x, job.sums_width, token)
        dot = call(b, job, DOT, packed_row(b, job, row), x, job.width, sums_of_x)
        b.store(dot, cell(b, job.out, job.total, token, row))
    return module
