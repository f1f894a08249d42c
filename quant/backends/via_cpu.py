"""The backend that works on the CPU, for a device on which even torch gave wrong values."""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from ..formats import Format
from . import torch_ops
from .tiles import tiled_linear

FUSED_TOKENS = sys.maxsize


def dequantize(packed: Tensor, fmt: Format, out: Tensor) -> None:
    dense = torch.empty_like(out, device="cpu")
    torch_ops.dequantize(packed.cpu(), fmt, dense)
    out.copy_(dense)


def matmul(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    out = tiled_linear(torch_ops, x.cpu().float(), packed.cpu(), fmt, None)
    return out.to(x.dtype).to(x.device)
