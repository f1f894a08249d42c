"""The Triton kernels compile for NVIDIA and AMD cards. This needs no GPU."""

import pytest

from lazygguf.quant.formats import FORMATS
from support.triton_targets import compiled_by_triton

TARGETS = [("cuda", 75, 32), ("cuda", 86, 32), ("cuda", 90, 32), ("hip", "gfx1100", 32)]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target[1]))
@pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)
def test_compiles(fmt, target):
    # Each format meets all three float types, and each target too, without the whole product.
    floats = ("*fp32", "*fp16", "*bf16")[(fmt.qtype + TARGETS.index(target)) % 3]
    binary = "cubin" if target[0] == "cuda" else "hsaco"
    for kernel in ("dequantize", "matmul"):
        compiled = compiled_by_triton(kernel, fmt, floats, target, count="i64", aligned=False)
        assert compiled.asm[binary]
