"""Runs a backend on a small weight, and compares it with torch's dequantizer on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from ..formats import Format
from ..samples import random_rows
from . import torch_ops
from .interface import FLOAT_DTYPES, Kernels
from .tiles import tiled_linear

# Three tiles, the last one short. Neither a row nor the whole weight fills its last thread block.
ROWS, WIDTH, TILE_ROWS = 37, 768, 16
# The llvm backend has other code for each of these.
TOKENS = (1, 19, 31)

# The vendor's matmul may be set to round, as with TF32 or float16 sums. A lost tile is far worse.
TILED_TOLERANCE = 0.03


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found.cpu().double() - expected).norm() <= tolerance * expected.norm())


def values_of(packed: Tensor, fmt: Format) -> Tensor:
    """Dequantize rows with torch on the CPU, which is the reference."""
    weight = packed.new_empty(len(packed), fmt.width(packed.shape[1]), dtype=torch.float32)
    torch_ops.dequantize(packed, fmt, weight)
    return weight


def sample_weight(fmt: Format, rows: int, width: int) -> tuple[Tensor, Tensor]:
    """Return random packed rows on the CPU, and their values."""
    packed = torch.from_numpy(random_rows(fmt.qtype, rows, width))
    return packed, values_of(packed, fmt)


def find_mismatch(
    kernels: Kernels, device: torch.device, fmt: Format, dtype: torch.dtype
) -> str | None:
    """Return what the backend gets wrong, or None. This waits for the device."""
    packed, weight = sample_weight(fmt, ROWS, WIDTH)
    packed = packed.to(device)

    dequantized = torch.zeros(ROWS, WIDTH, dtype=dtype, device=device)
    kernels.dequantize(packed, fmt, dequantized)
    if not torch.equal(dequantized.cpu().float(), weight.to(dtype).float()):
        return "weights"
    if dtype not in FLOAT_DTYPES:
        return None

    x = torch.arange(max(TOKENS) * WIDTH, device="cpu").view(-1, WIDTH).sin().to(dtype)
    exact = x.double() @ weight.double().T
    x = x.to(device)
    if kernels.FUSED_TOKENS:
        tolerance = max(1e-5, torch.finfo(dtype).eps)
        for tokens in sorted({min(count, kernels.FUSED_TOKENS) for count in TOKENS}):
            if not is_close(kernels.matmul(x[:tokens], packed, fmt), exact[:tokens], tolerance):
                return "fused products"

    tile_bytes = TILE_ROWS * WIDTH * dtype.itemsize
    for bias, expected in ((None, exact), (x.new_ones(ROWS), exact + 1)):
        found = tiled_linear(kernels, x, packed, fmt, bias, tile_bytes)
        if not is_close(found, expected, TILED_TOLERANCE):
            return "tiled products"
    return None
