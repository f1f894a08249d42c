"""Indexing and joining weights by their rows. Packed rows move as bytes, and stay packed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dequant import dequantize_tensor
from ..quant.tensor import has_plain_rows, packed_bytes, params_of, with_params


def _are_packed_alike(weights: Sequence[Tensor]) -> bool:
    if not all(weight.ndim > 1 and has_plain_rows(weight) for weight in weights):
        return False
    return len({(params_of(w).qtype, params_of(w).factor, w.shape[1:]) for w in weights}) == 1


def take(weight: Tensor, index: Tensor | slice) -> Tensor:
    """`weight[index]`. A slice shares the bytes."""
    if not _are_packed_alike([weight]):
        return dequantize_tensor(weight)[index]
    data = packed_bytes(weight)
    rows = data.view(len(weight), -1)[index]
    shape = (len(rows), *weight.shape[1:])
    return with_params(weight, rows.view(-1, data.shape[1]), orig_shape=shape)


def cat(weights: Sequence[Tensor]) -> Tensor:
    """`torch.cat`. Weights of different types are dequantized for it."""
    if not _are_packed_alike(weights):
        return torch.cat([dequantize_tensor(weight) for weight in weights])
    data = torch.cat([packed_bytes(weight) for weight in weights])
    shape = (sum(map(len, weights)), *weights[0].shape[1:])
    return with_params(weights[0], data, orig_shape=shape)


def interleave(even: Tensor, odd: Tensor) -> Tensor:
    """Two [experts, rows, ...] weights as one [experts, 2 * rows, ...]."""
    shape = (len(even), 2 * even.shape[1], *even.shape[2:])
    if even.ndim == 3 and _are_packed_alike([even, odd]):
        data = torch.stack([packed_bytes(even), packed_bytes(odd)], 1).flatten(0, 1)
        return with_params(even, data, orig_shape=shape)
    return torch.stack([dequantize_tensor(even), dequantize_tensor(odd)], 2).view(shape)
