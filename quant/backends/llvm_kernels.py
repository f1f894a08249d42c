"""The llvm backend: CPU kernels that llvmlite compiles in memory for this processor."""

from __future__ import annotations

import ctypes
import sys

import torch
from torch import Tensor

from ..formats import Format
from . import handover
from .llvm_drivers import row_drivers
from .llvm_matmul import MOST_TOKENS, matmul_drivers, tiling_for
from .llvm_processors import VectorUnit, host
from .llvm_rows import format_module, offsets_per_block
from .llvm_runtime import compiled, run
from .tiles import tiled_linear

# `matmul` takes any number, and itself hands over to torch by the rule in `handover.py`.
FUSED_TOKENS = sys.maxsize
# Up to so many, each token has its own dot products, and no weight is stored.
DOT_TOKENS = 2
# The most rows in a claim. Their sums must stay in the second-level cache.
_LARGEST_CLAIM = 96

_SUM_RUNS = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def _unit() -> VectorUnit:
    return host().unit


def _over_rows(packed: Tensor, fmt: Format, function: str, threads: int) -> dict[str, int]:
    """Return the part of a job that says how to read the weight, and how to share out its rows."""
    (rows, row_bytes), unit = packed.shape, _unit()
    # Whole strips, and several claims for each thread, so that none works alone for long.
    strips = -(-rows // (8 * threads * unit.sums))
    return {
        "function": compiled(function, format_module, fmt, unit),
        "packed": packed.data_ptr(),
        "total": rows,
        "claim": min(_LARGEST_CLAIM, strips * unit.sums),
        "row_bytes": row_bytes,
        "width": fmt.width(row_bytes),
    }


def dequantize(packed: Tensor, fmt: Format, out: Tensor) -> None:
    threads = torch.get_num_threads()
    job = _over_rows(packed, fmt, "dequantize", threads)
    run(compiled("dequantize", row_drivers), threads, **job, out=out.data_ptr())


def _by_dot_products(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    (tokens, width), threads = x.shape, torch.get_num_threads()
    out, job = x.new_empty(tokens, packed.shape[0]), _over_rows(packed, fmt, "dot", threads)
    job.update(x=x.data_ptr(), tokens=tokens, out=out.data_ptr())
    if runs := width // fmt.size * offsets_per_block(fmt):
        sums = (ctypes.c_float * (tokens * runs))()
        sum_runs = _SUM_RUNS(compiled("sum_runs", format_module, fmt, _unit()))
        sum_runs(x.data_ptr(), sums, tokens * width)
        job.update(sums_of_x=ctypes.addressof(sums), sums_width=runs)
    run(compiled("dot", row_drivers), threads, **job)
    return out


def _multiply_into(out: Tensor, x: Tensor, packed: Tensor, fmt: Format) -> None:
    (tokens, width), threads = x.shape, torch.get_num_threads()
    tiling = tiling_for(_unit(), tokens)
    panels = x.new_empty(tiling.padded(tokens), width)
    job = {"total": tokens, "claim": tiling.panel, "width": width}
    job.update(x=x.data_ptr(), out=panels.data_ptr())
    run(compiled("interleave", matmul_drivers, tiling), threads, **job)

    job = _over_rows(packed, fmt, "dequantize", threads)
    size = tiling.scratch_size(job["claim"], tokens)
    scratch = x.new_empty(threads, size)
    job.update(x=panels.data_ptr(), tokens=tokens, out=out.data_ptr())
    job.update(scratch=scratch.data_ptr(), scratch_size=size)
    run(compiled("matmul", matmul_drivers, tiling), threads, **job)


def _by_register_tiles(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    out = x.new_empty(x.shape[0], packed.shape[0])
    for first in range(0, x.shape[0], MOST_TOKENS):
        part = slice(first, first + MOST_TOKENS)
        _multiply_into(out[part], x[part], packed, fmt)
    return out


def matmul(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    """Return `x @ weight.T`."""
    tokens, width = x.shape
    if tokens <= DOT_TOKENS:
        return _by_dot_products(x, packed, fmt)
    if handover.is_for_torch(tokens, packed.shape[0] * width):
        return tiled_linear(sys.modules[__name__], x, packed, fmt, None)
    return _by_register_tiles(x, packed, fmt)
