"""The llvm backend: CPU kernels that llvmlite compiles in memory for this processor."""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from llvmlite import binding as llvm
from llvmlite import ir
from torch import Tensor

from ..formats import Format
from ..once import Once
from . import handover
from .llvm_drivers import JOB_FIELDS, row_drivers
from .llvm_matmul import MOST_TOKENS, matmul_drivers, tiling_for
from .llvm_processors import VectorUnit, host, optimized
from .llvm_rows import format_module, offsets_per_block
from .tiles import tiled_linear

# `matmul` takes any number, and itself hands over to torch where that is faster.
FUSED_TOKENS = sys.maxsize
# Up to so many, each token has its own dot products, and no weight is stored.
DOT_TOKENS = 2
# The most rows in a claim. Their sums must stay in the second-level cache.
_LARGEST_CLAIM = 96

_SUM_RUNS = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@Once
def _engine(write: Callable[..., ir.Module], *arguments: Hashable) -> llvm.ExecutionEngine:
    """Compile the module that `write(*arguments)` gives. Its code lives as long as the engine."""
    machine = host().machine()
    engine = llvm.create_mcjit_compiler(optimized(write(*arguments), machine), machine)
    engine.finalize_object()
    return engine


@Once
def _compiled(name: str, write: Callable[..., ir.Module], *arguments: Hashable) -> int:
    """Return the address of a function in the module that `write(*arguments)` gives."""
    return _engine(write, *arguments).get_function_address(name)


def _unit() -> VectorUnit:
    return host().unit


@Once
def _launcher() -> Callable[[int, Any, int], None]:
    """Return a function that runs a driver on some threads: torch's own where it shares them.

    torch's threads spin for a while after each operation, so a second pool would compete with them.
    """
    if platform.system() == "Linux" and torch.backends.openmp.is_available():
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        return lambda driver, job, threads: parallel(ctypes.c_void_p(driver), job, threads, 0)
    pool = ThreadPoolExecutor(thread_name_prefix="lazygguf")

    def launch(driver: int, job: Any, threads: int) -> None:
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(driver)
        others = [pool.submit(run, job) for _ in range(threads - 1)]
        try:
            run(job)
        finally:  # The job's buffers must outlive every thread.
            for other in others:
                other.result()

    return launch


def _run(driver: int, threads: int, **fields: int) -> None:
    job = (ctypes.c_int64 * len(JOB_FIELDS))(*[fields.get(name, 0) for name in JOB_FIELDS])
    _launcher()(driver, job, threads)


def _over_rows(packed: Tensor, fmt: Format, function: str, threads: int) -> dict[str, int]:
    """Return the part of a job that says how to read the weight, and how to share out its rows."""
    (rows, row_bytes), unit = packed.shape, _unit()
    # Whole strips, and several claims for each thread, so that none works alone for long.
    strips = -(-rows // (8 * threads * unit.sums))
    return {
        "function": _compiled(function, format_module, fmt, unit),
        "packed": packed.data_ptr(),
        "total": rows,
        "claim": min(_LARGEST_CLAIM, strips * unit.sums),
        "row_bytes": row_bytes,
        "width": fmt.width(row_bytes),
    }


def dequantize(packed: Tensor, fmt: Format, out: Tensor) -> None:
    threads = torch.get_num_threads()
    job = _over_rows(packed, fmt, "dequantize", threads)
    _run(_compiled("dequantize", row_drivers), threads, **job, out=out.data_ptr())


def _by_dot_products(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    (tokens, width), threads = x.shape, torch.get_num_threads()
    out, job = x.new_empty(tokens, packed.shape[0]), _over_rows(packed, fmt, "dot", threads)
    job.update(x=x.data_ptr(), tokens=tokens, out=out.data_ptr())
    if runs := width // fmt.size * offsets_per_block(fmt):
        sums = (ctypes.c_float * (tokens * runs))()
        sum_runs = _SUM_RUNS(_compiled("sum_runs", format_module, fmt, _unit()))
        sum_runs(x.data_ptr(), sums, tokens * width)
        job.update(sums_of_x=ctypes.addressof(sums), sums_width=runs)
    _run(_compiled("dot", row_drivers), threads, **job)
    return out


def _multiply_into(out: Tensor, x: Tensor, packed: Tensor, fmt: Format) -> None:
    (tokens, width), threads = x.shape, torch.get_num_threads()
    tiling = tiling_for(_unit(), tokens)
    panels = x.new_empty(tiling.padded(tokens), width)
    job = {"total": tokens, "claim": tiling.panel, "width": width}
    job.update(x=x.data_ptr(), out=panels.data_ptr())
    _run(_compiled("interleave", matmul_drivers, tiling), threads, **job)

    job = _over_rows(packed, fmt, "dequantize", threads)
    size = tiling.scratch_size(job["claim"], tokens)
    scratch = x.new_empty(threads, size)
    job.update(x=panels.data_ptr(), tokens=tokens, out=out.data_ptr())
    job.update(scratch=scratch.data_ptr(), scratch_size=size)
    _run(_compiled("matmul", matmul_drivers, tiling), threads, **job)


def _by_register_tiles(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    out = x.new_empty(x.shape[0], packed.shape[0])
    for first in range(0, x.shape[0], MOST_TOKENS):
        part = slice(first, first + MOST_TOKENS)
        _multiply_into(out[part], x[part], packed, fmt)
    return out


def _by_torch(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    return tiled_linear(sys.modules[__name__], x, packed, fmt, None)


def matmul(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    """Return `x @ weight.T`."""
    if x.shape[0] <= DOT_TOKENS:
        return _by_dot_products(x, packed, fmt)
    return handover.faster(_by_register_tiles, _by_torch, x, packed, fmt)(x, packed, fmt)
