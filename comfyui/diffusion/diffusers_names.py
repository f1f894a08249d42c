"""Has ComfyUI convert a transformer in diffusers' format, and keeps its weights packed."""

from __future__ import annotations

import comfy.model_detection
import torch
from torch import Tensor

from ...quant.tensor import StateDict
from ...weights import rows
from .. import host


def _row_labels(number: int, weight: Tensor) -> Tensor:
    """Return a stand-in for a weight, whose rows are (the weight's number, the row's number)."""
    row_numbers = torch.arange(len(weight) if weight.ndim else 1)
    return torch.stack([torch.full_like(row_numbers, number), row_numbers], dim=1)


def _gather_rows(labels: Tensor, weights: list[Tensor]) -> Tensor:
    """Return the weight whose rows are the labelled ones."""
    numbers, counts = labels[:, 0].unique_consecutive(return_counts=True)
    parts = []
    for number, index in zip(numbers.tolist(), labels[:, 1].split(counts.tolist()), strict=True):
        weight = weights[number]
        is_whole = weight.ndim == 0 or torch.equal(index, torch.arange(len(weight)))
        parts.append(weight if is_whole else rows.take(weight, index))
    return parts[0] if len(parts) == 1 else rows.cat(parts)


def from_diffusers(state_dict: StateDict) -> tuple[StateDict, list[str]]:
    """Return a diffusers model's weights under ComfyUI's names, and the keys that it did not take.

    `convert_diffusers_mmdit` would fuse Q, K and V into dense weights. So it is given stand-ins,
    which show where each row goes, and the real rows follow as bytes.
    """
    host.DIFFUSERS_NAMES.require()
    weights = list(state_dict.values())
    stand_ins = {key: _row_labels(number, weights[number]) for number, key in enumerate(state_dict)}
    converted = comfy.model_detection.convert_diffusers_mmdit(stand_ins, "")
    if converted is None:
        return state_dict, []
    return {key: _gather_rows(labels, weights) for key, labels in converted.items()}, [*stand_ins]
