"""The nvrtc and hiprtc backends: the generated kernels on NVIDIA and AMD cards."""

from __future__ import annotations

from ctypes import c_void_p

import torch
from torch import Tensor

from ..formats import Format
from ..once import Once
from . import c_source
from .c_reader import WEIGHTS_PER_THREAD, alignment
from .c_source import LANES, RUN_BYTES, THREADS, aligned
from .gpu_vendors import Vendor


class RtcKernels:
    FUSED_TOKENS = c_source.MAX_FUSED_TOKENS

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor
        self._kernels = Once(self._load)

    def _load(self, fmt: Format, dtype: torch.dtype, device: torch.device) -> dict[str, c_void_p]:
        return self.vendor.load(c_source.source(fmt, dtype), ("dequantize", "matmul"), device)

    def dequantize(self, packed: Tensor, fmt: Format, out: Tensor) -> None:
        kernel = self._kernels(fmt, out.dtype, out.device)["dequantize"]
        packed, pieces = aligned(packed, alignment(fmt)), out.numel() // WEIGHTS_PER_THREAD
        blocks = -(-pieces // THREADS)
        arguments = (packed.data_ptr(), out.data_ptr(), pieces)
        self.vendor.launch(kernel, out.device, blocks, THREADS, *arguments)

    def matmul(self, x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
        kernel = self._kernels(fmt, x.dtype, x.device)["matmul"]
        x, packed = aligned(x, RUN_BYTES), aligned(packed, alignment(fmt))
        (tokens, width), rows = x.shape, len(packed)
        out = x.new_empty(tokens, rows)
        blocks = -(-rows * LANES // THREADS)
        arguments = (packed.data_ptr(), x.data_ptr(), out.data_ptr(), rows, width, tokens)
        self.vendor.launch(kernel, x.device, blocks, THREADS, *arguments)
        return out
