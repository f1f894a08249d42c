"""Compiles LLVM modules in memory for this processor, and runs their drivers on threads."""

from __future__ import annotations

import ctypes
import platform
import struct
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from llvmlite import binding as llvm
from llvmlite import ir

from ..once import Once
from .llvm_drivers import JOB_FIELDS
from .llvm_processors import host, optimized

_NO_JOB = dict.fromkeys(JOB_FIELDS, 0)
_Job = ctypes.c_int64 * len(JOB_FIELDS)
_pack = struct.Struct(f"{len(JOB_FIELDS)}Q").pack


@Once
def _engine(write: Callable[..., ir.Module], *arguments: Hashable) -> llvm.ExecutionEngine:
    """Compile the module that `write(*arguments)` gives. Its code lives as long as the engine."""
    machine = host().machine()
    engine = llvm.create_mcjit_compiler(optimized(write(*arguments), machine), machine)
    engine.finalize_object()
    return engine


@Once
def compiled(name: str, write: Callable[..., ir.Module], *arguments: Hashable) -> int:
    """Return the address of a function in the module that `write(*arguments)` gives."""
    return _engine(write, *arguments).get_function_address(name)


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


def run(driver: int, threads: int, **fields: int) -> None:
    """Run a driver on the job that has these of `JOB_FIELDS`. The others are 0."""
    _launcher()(driver, _Job.from_buffer_copy(_pack(*(_NO_JOB | fields).values())), threads)
