"""From values to packed bytes, in torch and on any device, as `ggml_quantize_chunk` does."""

from __future__ import annotations

import math

import torch
from gguf import QK_K
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ...quant.byte_shifts import safe_byte_shifts
from .packing import QUANTIZERS, QuantizedBlocks, Quantizer
from .scale_search import Scales, nearest_quants, reciprocal, search_scales

FLOAT_DTYPES: dict[int, torch.dtype] = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
}


def chunk_rows(width: int, device: torch.device) -> int:
    """Return how many rows to take at once: what stays in a CPU's cache, or keeps a GPU busy."""
    return max(1, (1 << 20 if device.type == "cpu" else 1 << 23) // max(width, 1))


def rows_in_whole_blocks(width: int) -> int:
    """Return the fewest rows that together are whole blocks of every format."""
    return QK_K // math.gcd(width, QK_K)


def is_finite(x: Tensor) -> bool:
    """Return whether all values are finite, several times faster than `isfinite().all()`.

    The extremes are NaN if any value is.
    """
    return not x.numel() or bool(torch.stack(x.aminmax()).isfinite().all())


def by_group(quantizer: Quantizer, rows: Tensor) -> Tensor:
    """View rows in the layout of `scale_search.py`."""
    return rows.reshape(-1, quantizer.group).T.unflatten(1, (len(rows), -1))


def as_whole_blocks(quantizer: Quantizer, rows: Tensor) -> Tensor:
    """Return rows that are not whole blocks as rows of one block, which runs on into the next."""
    size = quantizer.format.size
    return rows.reshape(-1, size) if rows.shape[1] % size else rows


def scales_for(quantizer: Quantizer, rows: Tensor, importance: Tensor | None) -> Scales:
    """Find the scales of `as_whole_blocks(rows)`, given the importance of each column of `rows`."""
    blocks = as_whole_blocks(quantizer, rows)
    if importance is not None:
        if blocks is not rows:
            importance = importance.expand_as(rows)
        groups = by_group(quantizer, importance.reshape(-1, blocks.shape[1])).contiguous()
        # Only the ratios within a group matter. A column that was never used still counts a little.
        importance = (groups * reciprocal(groups.mean(0))).clamp_(min=1e-3)
    return search_scales(quantizer, by_group(quantizer, blocks), importance)


def pack_blocks(quantizer: Quantizer, q: Tensor, scales: Scales) -> Tensor:
    """Pack `q`, which is [rows, columns]. Raises OverflowError if a scale is beyond float16."""
    if not (is_finite(scales.d) and is_finite(scales.dmin)):
        raise OverflowError
    q = q.reshape(-1, quantizer.format.size)
    halves = (half.half().view(-1, 1) for half in (scales.d, scales.dmin))
    integers = (
        each.to(torch.int16).to(torch.uint8).view(len(q), -1) if quantizer.scale_levels else each
        for each in (scales.scales, scales.mins)
    )
    with safe_byte_shifts(q.device):
        return quantizer.pack(QuantizedBlocks(q, *halves, *integers)).view(len(scales.d), -1)


def quantize_rows(rows: Tensor, qtype: int, importance: Tensor | None = None) -> Tensor:
    """Quantize a float32 matrix to rows of bytes. `importance` weighs each column's squared error.

    Raises OverflowError for values that the type cannot hold, which includes NaN and infinity.

    >>> quantize_rows(torch.randn(8, 512), Type.Q4_K).shape
    torch.Size([8, 288])
    """
    if qtype in FLOAT_DTYPES:
        narrowed = rows.to(FLOAT_DTYPES[qtype]).contiguous()
        if not is_finite(narrowed):
            raise OverflowError
        return narrowed.view(torch.uint8)
    if not is_finite(rows):
        raise OverflowError
    quantizer = QUANTIZERS[qtype]
    scales, rows = scales_for(quantizer, rows, importance), as_whole_blocks(quantizer, rows)
    groups = rows.reshape(len(rows), -1, quantizer.group)
    if quantizer.has_min:
        groups = groups + scales.minimum[..., None]
    q = nearest_quants(quantizer, groups * reciprocal(scales.step)[..., None])
    return pack_blocks(quantizer, q, scales)
