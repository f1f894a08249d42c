"""The Triton kernels compile for NVIDIA and AMD cards. This needs no GPU."""

import pytest
import torch

from lazygguf.quant.formats import FORMATS

triton = pytest.importorskip("triton")

TARGETS = [("cuda", 75, 32), ("cuda", 86, 32), ("cuda", 90, 32), ("hip", "gfx1100", 32)]
POINTERS = {torch.uint8: "*u8", torch.int8: "*i8", torch.float32: "*fp32"}


def build(kernel, target, types, constants):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    return triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget(*target)).asm


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target[1]))
@pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)
def test_compiles(fmt, target):
    from lazygguf.quant.backends import triton_kernels

    constants = triton_kernels.format_arguments(torch.empty(0, dtype=torch.uint8), fmt)
    # Each format meets all three float types, and each target too, without the whole product.
    floats = ("*fp32", "*fp16", "*bf16")[(fmt.qtype + TARGETS.index(target)) % 3]
    types = {name: POINTERS[constants.pop(name).dtype] for name in "tu"}
    types |= {
        "packed": "*u8",
        "x": floats,
        "out": floats,
        "count": "i64",
        "rows": "i32",
        "tokens": "i32",
    }
    binary = "cubin" if target[0] == "cuda" else "hsaco"
    assert build(
        triton_kernels.decode_kernel, target, types, constants | triton_kernels.DECODE_SHAPE
    )[binary]
    assert build(
        triton_kernels.matmul_kernel,
        target,
        types,
        constants | triton_kernels.MATMUL_SHAPE | {"PER_ROW": 144},
    )[binary]
