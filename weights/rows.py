"""Indexing and joining weights by their rows. Packed ones stay packed, and if they can, mapped."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dequant import dequantize_tensor, swap_row_groups
from ..quant import mapped
from ..quant.params import Part, RowGroups
from ..quant.tensor import (
    has_plain_rows,
    packed_bytes,
    params_of,
    with_params,
)

# Parts stay in the map if what lies between them is at most this share of their size. Those other
# bytes go along to a GPU.
_LARGEST_GAP = 0.5


def _is_plain_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and has_plain_rows(weight)


def take(weight: Tensor, index: Tensor | slice) -> Tensor:
    """Return `weight[index]`. A slice shares the bytes."""
    if not _is_plain_matrix(weight):
        return dequantize_tensor(weight)[index]
    data = packed_bytes(weight)
    rows = data.view(len(weight), -1)[index]
    shape = (len(rows), *weight.shape[1:])
    return with_params(weight, rows.view(-1, data.shape[1]), orig_shape=shape)


def regroup(weight: Tensor, groups: RowGroups) -> Tensor:
    """Reorder a weight's first axis. A packed one stays, and each matmul's result is reordered."""
    if weight.ndim == 2 and has_plain_rows(weight):
        return with_params(weight, row_groups=groups)
    return swap_row_groups(dequantize_tensor(weight), groups, axis=0)


def _bytes_of_all(weights: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """Return one stretch of bytes that holds all these weights, and where each starts in it."""
    extents = [mapped.extent_of(packed_bytes(weight)) for weight in weights]
    found = [extent for extent in extents if extent]
    if len(found) == len(weights) and len({extent.file for extent in found}) == 1:
        start = min(extent.offset for extent in found)
        nbytes = max(extent.offset + extent.nbytes for extent in found) - start
        if nbytes <= (1 + _LARGEST_GAP) * sum(extent.nbytes for extent in found):
            stretch = mapped.Extent(found[0].file, start, nbytes).tensor()
            return stretch, [extent.offset - start for extent in found]
    pieces: list[Tensor] = []
    starts = []
    for weight in weights:
        starts.append(sum(map(len, pieces)))
        data = packed_bytes(weight).flatten()
        pieces += [data, data.new_zeros(-len(data) % 32)]  # Aligned as in a file.
    return torch.cat(pieces), starts


def _join(weights: Sequence[Tensor], groups: RowGroups | None = None) -> Tensor:
    """Join packed weights, which may be of different types, along the last axis but one."""
    data, starts = _bytes_of_all(weights)
    parts = tuple(
        Part(start, packed_bytes(weight).shape[1], params_of(weight))
        for start, weight in zip(starts, weights, strict=True)
    )
    *experts, _, width = weights[0].shape
    shape = (*experts, sum(weight.shape[-2] for weight in weights), width)
    of_the_parts = {"factor": 1.0, "column_groups": None, "damage_check": None}
    return with_params(
        weights[0], data[None], orig_shape=shape, parts=parts, row_groups=groups, **of_the_parts
    )


def cat(weights: Sequence[Tensor]) -> Tensor:
    """Concatenate weights as `torch.cat` does, keeping packed matrices packed."""
    are_matrices = all(weight.ndim == 2 and has_plain_rows(weight) for weight in weights)
    if are_matrices and len({weight.shape[1] for weight in weights}) == 1:
        return _join(weights)
    return torch.cat([dequantize_tensor(weight) for weight in weights])


def interleave(even: Tensor, odd: Tensor) -> Tensor:
    """Interleave two [experts, rows, ...] weights into one [experts, 2 * rows, ...]."""
    if even.ndim == 3 and even.shape == odd.shape and has_plain_rows(even) and has_plain_rows(odd):
        return _join([even, odd], RowGroups(outer=1, a=2, b=even.shape[1]))
    return torch.stack([dequantize_tensor(even), dequantize_tensor(odd)], 2).flatten(1, 2)
