"""The llvm backend: CPU kernels that llvmlite compiles in memory for this processor."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from llvmlite import binding as llvm
from llvmlite import ir
from torch import Tensor

from ..formats import Format
from ..once import Once
from .llvm_loops import JOB, ROWS, driver_module, format_module
from .llvm_reader import WIDTH

# Up to DOT_TOKENS, weights go from their bytes to the sum without being stored. Up to
# FUSED_TOKENS they are stored in cache. Past it dequantizing is a small share of the time, and the
# vendor's matmul may have wider hardware to use.
DOT_TOKENS, FUSED_TOKENS = 2, 512


def _compile(module: ir.Module) -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    arm = platform.machine().lower() in ("arm64", "aarch64")
    if not arm and not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        raise RuntimeError("the processor has neither AVX2 nor NEON")
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=3, jit=True
    )
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(parsed, passes)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine


@Once
def _code(fmt: Format | None) -> llvm.ExecutionEngine:
    """A format's functions, or the drivers. They live as long as the engine does."""
    return _compile(format_module(fmt) if fmt else driver_module())


@Once
def _launcher() -> Callable[[int, Any, int], None]:
    """Run a driver on some threads: torch's own where it shares them.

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


def _run(driver: str, packed: Tensor, fmt: Format, threads: int, **fields: int) -> None:
    rows, row_bytes = packed.shape
    fields.update(
        function=_code(fmt).get_function_address("dot" if driver == "dot" else "dequantize"),
        packed=packed.data_ptr(),
        rows=rows,
        row_bytes=row_bytes,
        width=fmt.width(row_bytes),
    )
    job = (ctypes.c_int64 * len(JOB))(*(fields.get(name, 0) for name in JOB))
    _launcher()(_code(None).get_function_address(driver), job, threads)


def dequantize(packed: Tensor, fmt: Format, out: Tensor) -> None:
    _run("dequantize", packed, fmt, torch.get_num_threads(), out=out.data_ptr())


def matmul(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    """`x @ weight.T`, dequantizing and multiplying in one pass."""
    (tokens, width), threads = x.shape, torch.get_num_threads()
    if tokens <= DOT_TOKENS:
        out = x.new_empty(tokens, len(packed))
        _run("dot", packed, fmt, threads, x=x.data_ptr(), tokens=tokens, out=out.data_ptr())
        return out
    padded = torch.nn.functional.pad(x, (0, 0, 0, -tokens % WIDTH)) if tokens % WIDTH else x
    panels = padded.view(-1, WIDTH, width).transpose(1, 2).contiguous()
    out, scratch = x.new_empty(len(padded), len(packed)), x.new_zeros(threads, ROWS, width)
    pointers = {"x": panels.data_ptr(), "out": out.data_ptr(), "scratch": scratch.data_ptr()}
    _run("matmul", packed, fmt, threads, tokens=tokens, **pointers)
    return out[:tokens]
