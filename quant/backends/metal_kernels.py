"""The metal backend: the generated dequantizers on Apple's GPUs. torch compiles and queues them."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..formats import Format
from ..once import Once
from . import c_source
from .c_reader import WEIGHTS_PER_THREAD, alignment

FUSED_TOKENS = 0


@Once
def _shader(fmt: Format, dtype: torch.dtype) -> tuple[Any, Any]:
    """Compile a dequantizer. Return its library, which has to outlive it, and the kernel."""
    library = torch.mps.compile_shader("#include <metal_stdlib>\n" + c_source.source(fmt, dtype))
    return library, library.dequantize


def dequantize(packed: Tensor, fmt: Format, out: Tensor) -> None:
    _, kernel = _shader(fmt, out.dtype)
    kernel(c_source.aligned(packed, alignment(fmt)), out, threads=out.numel() // WEIGHTS_PER_THREAD)


def matmul(x: Tensor, packed: Tensor, fmt: Format) -> NoReturn:
    raise NotImplementedError("Metal has no fused matmul.")
