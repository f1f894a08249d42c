"""Moving the rows of a weight, as bytes if it is packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dequant import dequantize_tensor
from ..quant.tensor import is_quantized, with_params


def dense(weight: Tensor) -> Tensor:
    return dequantize_tensor(weight, torch.float32)


def _alike(weights: Sequence[Any]) -> bool:
    """Whether all are packed the same way, in whole rows of their own."""
    if not all(
        is_quantized(w) and w.ndim > 1 and len(w._qdata) == w.shape[:-1].numel() for w in weights
    ):
        return False
    return len({(w._params.qtype, w._params.factor, w.shape[1:]) for w in weights}) == 1


def take(weight: Any, index: Tensor | slice) -> Tensor:
    """`weight[index]`. A slice shares the bytes."""
    if not _alike([weight]):
        return dequantize_tensor(weight)[index]
    rows = weight._qdata.view(len(weight), -1)[index]
    qdata = rows.view(-1, weight._qdata.shape[1])
    return with_params(weight, qdata, orig_shape=(len(rows), *weight.shape[1:]))


def join(weights: Sequence[Any]) -> Tensor:
    """`torch.cat`. Weights of different types are dequantized for it."""
    if _alike(weights):
        shape = (sum(map(len, weights)), *weights[0].shape[1:])
        return with_params(weights[0], torch.cat([w._qdata for w in weights]), orig_shape=shape)
    return torch.cat([dequantize_tensor(weight) for weight in weights])


def interleave(even: Any, odd: Any) -> Tensor:
    """Two [experts, rows, ...] weights as one [experts, 2 * rows, ...]."""
    shape = (len(even), 2 * even.shape[1], *even.shape[2:])
    if even.ndim == 3 and _alike([even, odd]):
        return with_params(
            even, torch.stack([even._qdata, odd._qdata], 1).flatten(0, 1), orig_shape=shape
        )
    return torch.stack([dequantize_tensor(even), dequantize_tensor(odd)], 2).view(shape)


def swapped(count: int, *sizes: int) -> Tensor:
    """The order of `count` rows after viewing them as `sizes` and exchanging axes 1 and 2."""
    return torch.arange(count).view(sizes).transpose(1, 2).flatten()
