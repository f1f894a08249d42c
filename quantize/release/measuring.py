"""Measures a file of a release against the original, and says how."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from .. import running
from ..compare import compare_weights
from ..conditioning import PADDED_PROMPTS, can_measure, conditioning_error, readings_of
from ..importance import Importance
from ..model import Model
from ..progress import Progress, counting
from ..sources import open_model

WEIGHTS, OUTPUTS, CONDITIONING = "Weight error", "Layer output error", "Conditioning error"
_IN_A_MODEL = "Error in "


def _output_error(
    original: Model, quant: Model, importance: Mapping[str, Importance], device: torch.device
) -> float:
    """Return the mean error of the Linears' outputs, each counted by its number of weights."""
    total = count = 0.0
    for name in sorted(importance.keys() & original.weights.keys() & quant.weights.keys()):
        a, b, squares = original.weights[name], quant.weights[name], importance[name].output_squares
        pairs = zip(a.chunks(device), b.chunks(device), strict=True)
        lost, whole = map(sum, zip(*((squares(y - x), squares(x)) for x, y in pairs), strict=True))
        total, count = total + a.size * math.sqrt(lost / (whole or 1)), count + a.size
    return total / max(count, 1)


def errors_of(
    original: Model,
    path: str,
    importance: Mapping[str, Importance],
    device: torch.device,
    progress: Progress,
) -> dict[str, float]:
    """Return the errors of the file at `path` by their titles, with the most telling first."""
    quant, errors = open_model(path, to_compare=True), {}
    if can_measure(original):
        prompts, (bare, *in_models) = running.built_in_prompts("comparison"), readings_of(original)
        advance = counting(progress, 1 + len(in_models))
        for reading in (*in_models, bare):
            title = _IN_A_MODEL + reading.model if reading.model else CONDITIONING
            errors[title] = conditioning_error(
                original, quant, prompts, device, reading=reading
            ).error
            advance(1)
        return errors
    if importance.keys() & original.weights.keys():
        errors[OUTPUTS] = _output_error(original, quant, importance, device)
    return errors | {WEIGHTS: compare_weights(original, quant, device, progress).weight_error}


def method_of(title: str, original: Model) -> str:
    """Say how the error of this title was measured."""
    if title == WEIGHTS:
        return (
            "the mean of the tensors' errors, each counted by its number of weights. No picture "
            "was sampled. Calibration raises this error, to lower that of the layers' outputs."
        )
    if title == OUTPUTS:
        return (
            "the mean error of the Linears' outputs, each counted by its number of weights, as "
            "estimated for the inputs that calibration saw."
        )
    count = len(running.built_in_prompts("comparison"))
    prompts = "of lazygguf's model-written prompts for comparisons"
    if title == CONDITIONING:
        return (
            f"that of the last hidden states, with no template or padding, for {count} {prompts}."
        )
    reading = next(r for r in readings_of(original) if _IN_A_MODEL + r.model == title)
    how = ["in its template"] if reading.template != "{}" else []
    if reading.padded_to:
        mask = "with" if reading.masks_padding else "without"
        how.append(f"padded to {reading.padded_to} tokens {mask} a mask")
    count = PADDED_PROMPTS if reading.padded_to else count
    used = ", ".join([f"{count} {prompts}", *how])
    return f"that of the states which {reading.model} reads, for {used}."
