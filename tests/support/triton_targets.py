"""Triton's compiler, for a GPU that need not be there."""

import pytest
import torch

POINTERS = {torch.uint8: "*u8", torch.int8: "*i8", torch.float32: "*fp32"}


def compiled_by_triton(name, fmt, floats, target, count="i32", aligned=True):
    """By default as Triton's launcher finds a usual weight: under 2^31, and aligned to 16 bytes."""
    triton = pytest.importorskip("triton", minversion="3.3")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from lazygguf.quant.backends import triton_kernels

    kernel, shape = {
        "dequantize": (triton_kernels.dequantize_kernel, triton_kernels.DEQUANTIZE_SHAPE),
        "matmul": (triton_kernels.matmul_kernel, triton_kernels.MATMUL_SHAPE | {"PER_ROW": 144}),
    }[name]
    constants = triton_kernels.format_arguments(torch.empty(0, dtype=torch.uint8), fmt) | shape
    types = {table: POINTERS[constants.pop(table).dtype] for table in "tu"}
    types |= {"packed": "*u8", "x": floats, "out": floats}
    types |= {"count": count, "rows": "i32", "tokens": "i32"}
    signature = {argument: types.get(argument, "constexpr") for argument in kernel.arg_names}
    hints = {
        (number,): [["tt.divisibility", 16]]
        for number, kind in enumerate(signature.values())
        if aligned and kind.startswith("*")
    }
    source = ASTSource(kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget(*target))
