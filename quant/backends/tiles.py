"""A matmul for many tokens: dequantize a tile of rows at a time, for the vendor's matmul."""

from __future__ import annotations

import torch
from torch import Tensor

from ..formats import Format
from .interface import Kernels

# The most dense bytes that a matmul holds at once.
CPU_TILE_BYTES, GPU_TILE_BYTES = 16 << 20, 128 << 20


def _matmul_into(out: Tensor, x: Tensor, tile: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return torch.mm(x, tile.T, out=out)
    return torch.addmm(bias, x, tile.T, out=out)


def rows_per_tile(rows: int, row_bytes: int, tile_bytes: int) -> int:
    """Share rows evenly among as few tiles of about this size as can be, in multiples of 16."""
    tiles = -(-rows * row_bytes // tile_bytes)
    return min(rows, -(-rows // (tiles * 16)) * 16)


def _tile_bytes(x: Tensor, rows: int, bias: Tensor | None) -> int:
    """Return how large a tile may be.

    cuBLAS fuses a bias only into a whole output. In several tiles the output is written twice, so
    a weight that is no larger than its output is one tile.
    """
    if x.is_cpu:
        return CPU_TILE_BYTES
    tokens, width = x.shape
    if x.is_cuda and bias is not None and width <= tokens:
        return rows * width * x.element_size()
    return GPU_TILE_BYTES


def tiled_linear(
    kernels: Kernels,
    x: Tensor,
    packed: Tensor,
    fmt: Format,
    bias: Tensor | None,
    tile_bytes: int | None = None,
) -> Tensor:
    (tokens, width), rows = x.shape, packed.shape[0]
    step = rows_per_tile(rows, width * x.element_size(), tile_bytes or _tile_bytes(x, rows, bias))
    buffer = x.new_empty(step, width)
    # CPU BLAS is up to twice as fast with the long side first.
    flipped = x.is_cpu and tokens < step
    out = x.new_empty(rows, tokens).T if flipped else x.new_empty(tokens, rows)
    if step == rows:  # Most layers are one tile, and each slice would cost microseconds.
        kernels.dequantize(packed, fmt, buffer)
        return _matmul_into(out, x, buffer, bias).contiguous()
    # Only these are trusted to multiply into a slice of columns. Apple's MPS leaves one unwritten
    # in every torch from before mid-2026.
    direct = x.is_cpu or x.is_cuda
    for first in range(0, rows, step):
        part, target = packed[first : first + step], out[:, first : first + step]
        tile, part_bias = buffer[: len(part)], None if bias is None else bias[first : first + step]
        kernels.dequantize(part, fmt, tile)
        if direct:
            _matmul_into(target, x, tile, part_bias)
        else:
            target.copy_(_matmul_into(x.new_empty(target.shape), x, tile, part_bias))
    return out.contiguous()
