"""The integer kernels' driver for a few tokens, each of which has its own dot products."""

from __future__ import annotations

from llvmlite import ir

from ..backends.llvm_builder import F32, I8, I64, address, cell, loop
from ..backends.llvm_drivers import DriverJob, call, driver, packed_row
from ..backends.llvm_rows import DOT
from .rounding import round_run

# A rounded token takes a byte for each column, and at most half a byte more for its runs.
BYTES_PER_COLUMN = 2


def _rounded_token(b: ir.IRBuilder, job: DriverJob, token: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return where this thread keeps a token's bytes, and the scales and sums of its runs."""
    size = b.mul(job.width, I64(BYTES_PER_COLUMN))
    values = cell(b, job.scratch, size, b.add(b.mul(job.thread, job.tokens), token), kind=I8)
    return values, address(b, values, job.width, I8)


def dot_driver(run: int) -> ir.Module:
    """Write the driver. Each thread rounds the tokens for itself, which is quicker than waiting."""

    def round_tokens(b: ir.IRBuilder, job: DriverJob) -> None:
        runs = b.udiv(job.width, I64(run))
        with loop(b, job.tokens) as token, loop(b, runs) as number:
            values, per_run = _rounded_token(b, job, token)
            column = b.mul(number, I64(run))
            rounded = round_run(b, cell(b, job.x, job.width, token, column), run)
            b.store(rounded.values, address(b, values, column, I8), align=1)
            b.store(rounded.scale, address(b, per_run, number))
            total = b.fmul(b.sitofp(rounded.total, F32), rounded.scale)
            b.store(total, cell(b, per_run, runs, 1, number))

    module = ir.Module()
    with (
        driver(module, "dot", round_tokens) as (b, job),
        loop(b, job.count) as i,
        loop(b, job.tokens) as token,
    ):
        row, (values, per_run) = b.add(job.first, i), _rounded_token(b, job, token)
        dot = call(b, job, DOT, packed_row(b, job, row), values, job.width, per_run)
        b.store(dot, cell(b, job.out, job.total, token, row))
    return module
