"""Finds the scales with which a block format holds given weights best.

It does the job of `make_qx_quants` and `make_qkx3_quants` in ggml's `ggml-quants.c`, for all groups
at once: try several scales, round with each, and keep the least-squares fit that leaves the least
error.

Weights come as [weights in a group, rows, groups in a row], because torch is fastest at sums over
the first axis. `importance` has that shape too, with one row if it is the same for all.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ...quant import codebooks
from .packing import Quantizer

# Less than any sum of weighed levels, unless they are all zero.
_TINY = 1e-6
_SMALLEST_HALF = 2.0**-24


class Scales(NamedTuple):
    """The scales and minimums of a matrix, as a block format stores them.

    `d` and `dmin` are [rows, blocks, 1], and the integers are [rows, blocks, groups].
    """

    d: Tensor
    dmin: Tensor
    scales: Tensor
    mins: Tensor

    @property
    def step(self) -> Tensor:
        """For each group, what multiplies a level."""
        return (self.d * self.scales).flatten(1)

    @property
    def minimum(self) -> Tensor:
        """For each group, what is then taken away."""
        return (self.dmin * self.mins).flatten(1)


def reciprocal(x: Tensor) -> Tensor:
    """Return `1 / x`, with 0 for 0."""
    return x.reciprocal().nan_to_num_(0.0, 0.0, 0.0)


@functools.cache
def _nearest_entries(quantizer: Quantizer, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the index and value of the codebook's nearest entry, for each half step."""
    assert quantizer.codebook
    entries = codebooks.on_device(quantizer.codebook, device).float().flatten()
    low, high = quantizer.levels
    middles = torch.arange(low + 0.25, high + 0.5, 0.5, device=device)
    indices = (middles[:, None] - entries).abs().argmin(1)
    return indices.to(torch.uint8), entries[indices]


def _look_up(quantizer: Quantizer, table: Tensor, x: Tensor) -> Tensor:
    half_steps = x.clamp_(*quantizer.levels).sub_(quantizer.levels[0]).mul_(2).int()
    return table.index_select(0, half_steps.flatten()).view(x.shape)


def nearest_levels(quantizer: Quantizer, x: Tensor) -> Tensor:
    """Round `x`, which is in steps and is overwritten, to the nearest levels."""
    if quantizer.codebook:
        return _look_up(quantizer, _nearest_entries(quantizer, x.device)[1], x)
    return x.round_().clamp_(*quantizer.levels)


def nearest_quants(quantizer: Quantizer, x: Tensor) -> Tensor:
    """Round `x` as `nearest_levels` does, to bytes that count from the lowest."""
    if quantizer.codebook:
        return _look_up(quantizer, _nearest_entries(quantizer, x.device)[0], x)
    return nearest_levels(quantizer, x).to(torch.int8).view(torch.uint8).add_(-quantizer.levels[0])


def _peak(x: Tensor, axis: int) -> Tensor:
    """Return the value of the largest magnitude, with its sign."""
    lowest, highest = x.amin(axis), x.amax(axis)
    return torch.maximum(highest, -lowest).copysign_(highest + lowest)


def _choose(is_better: Tensor, better: Tensor, old: Tensor) -> Tensor:
    """Choose as `torch.where` does among finite values, without a branch for a CPU to miss."""
    return torch.lerp(old, better, is_better.float())


def _error(
    quantizer: Quantizer, x: Tensor, importance: Tensor, step: Tensor, minimum: Tensor
) -> Tensor:
    """Return each group's squared error, if it is rounded with these."""
    shifted = x + minimum if quantizer.has_min else x
    error = nearest_levels(quantizer, shifted * reciprocal(step)).mul_(step).sub_(shifted)
    return error.square_().mul_(importance).sum(0)


def _spanning(quantizer: Quantizer, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step and minimum with which the levels just reach each group's extremes."""
    low, high = quantizer.levels
    if not quantizer.has_min:
        step = x.abs().amax(0) / high if low == -high else _peak(x, 0) / low
        return step, torch.zeros_like(step)
    lowest = x.amin(0)
    if quantizer.scale_levels:  # A K-quant's minimums all have one sign.
        lowest.clamp_(max=0)
    return (x.amax(0) - lowest) / high, -lowest


def _stretches(quantizer: Quantizer, thorough: bool) -> list[float]:
    """Return the factors to try on the weights, once their peak is on the lowest level."""
    low, high = quantizer.levels
    if quantizer.codebook:  # Its levels are not symmetric, so the peak is tried at both ends.
        at_the_top = [high / low * (1 + 0.03 * n) for n in range(-1, 4)]
        return [1 + 0.02 * n for n in range(-3, 8)] + at_the_top
    # How many steps the peak lies short of that level. More levels leave more to find.
    tries, first = (14, -1.6) if thorough else (4 + high // 7, -0.4)
    return [1 + short / low for short in torch.linspace(first, 0.8, tries).tolist()]


def _search_step(
    quantizer: Quantizer, x: Tensor, importance: Tensor, thorough: bool
) -> tuple[Tensor, Tensor]:
    step, minimum = _spanning(quantizer, x)
    in_steps, weighed_x = x * reciprocal(step), x * importance
    best_gain, scratch, products = torch.zeros_like(step), torch.empty_like(x), torch.empty_like(x)
    for stretch in _stretches(quantizer, thorough):
        levels = nearest_levels(quantizer, torch.mul(in_steps, stretch, out=scratch))
        product = torch.mul(levels, weighed_x, out=products).sum(0)
        fitted = product / levels.square_().mul_(importance).sum(0).clamp_(min=_TINY)
        gain = fitted * product  # What this takes off the squared error.
        step = _choose(gain > best_gain, fitted, step)
        best_gain = torch.maximum(gain, best_gain)
    return step, minimum


def _search_step_and_minimum(
    quantizer: Quantizer, x: Tensor, importance: Tensor, thorough: bool
) -> tuple[Tensor, Tensor]:
    step, minimum = _spanning(quantizer, x)
    total = importance.sum(0)
    mean = (x * importance).sum(0) / total
    weighed_x = (x - mean).mul_(importance)
    best_gain, scratch, products = torch.zeros_like(step), torch.empty_like(x), torch.empty_like(x)

    def attempt(in_steps: Tensor) -> None:
        """Round, and fit a straight line from the levels to the weights."""
        nonlocal step, minimum, best_gain
        levels = nearest_levels(quantizer, in_steps)
        mean_level = torch.mul(levels, importance, out=products).sum(0) / total
        product = torch.mul(levels.sub_(mean_level), weighed_x, out=products).sum(0)
        fitted = product / levels.square_().mul_(importance).sum(0).clamp_(min=_TINY)
        gain, fitted_minimum = fitted * product, fitted * mean_level - mean
        is_better = gain > best_gain
        if quantizer.scale_levels:
            is_better &= fitted_minimum >= 0
        step = _choose(is_better, fitted, step)
        minimum = _choose(is_better, fitted_minimum, minimum)
        best_gain = _choose(is_better, gain, best_gain)

    in_steps, high = (x + minimum).mul_(reciprocal(step)), quantizer.levels[1]
    # How many steps the lowest weight lies below the levels, and the highest above them.
    overhangs = (-0.5, -0.2, 0.1, 0.4, 0.8) if thorough else (-0.4, 0, 0.4)
    for below, above in itertools.product(overhangs, repeat=2):
        attempt(torch.mul(in_steps, 1 + (below + above) / high, out=scratch).sub_(below))
    attempt((x + minimum).mul_(reciprocal(step)))
    return step, minimum


def _as_half(x: Tensor) -> Tensor:
    return x.half().float()


def _as_integers(values: Tensor, levels: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Split values into a float16 for each block and the integers it multiplies, unrounded."""
    d = _peak(values, -1)[..., None] / max(levels, key=abs)
    # float16 is coarse this near to zero. Rounding down would cut off the largest value.
    d = _as_half((d.abs() / _SMALLEST_HALF).ceil_() * _SMALLEST_HALF * d.sign())
    return d, values * reciprocal(d)


def _round_scales(
    quantizer: Quantizer, x: Tensor, importance: Tensor, step: Tensor, minimum: Tensor
) -> Scales:
    """Round steps and minimums to a K-quant's small integers, each whichever way does better."""
    assert quantizer.scale_levels
    levels, shape = (
        quantizer.scale_levels,
        (len(step), -1, quantizer.format.size // quantizer.group),
    )
    d, scales = _as_integers(step.view(shape), levels)
    dmin, mins = _as_integers(minimum.view(shape), levels)
    best, least_error = Scales(d, dmin, scales, mins), torch.full_like(scales, torch.inf)
    for tried_scales in (scales.floor(), scales.ceil()):
        for tried_mins in (mins.floor(), mins.ceil()) if quantizer.has_min else (mins,):
            tried = Scales(d, dmin, tried_scales.clamp(*levels), tried_mins.clamp(*levels))
            error = _error(quantizer, x, importance, tried.step, tried.minimum).view(shape)
            is_better, least_error = error < least_error, torch.minimum(error, least_error)
            best = best._replace(
                scales=_choose(is_better, tried.scales, best.scales),
                mins=_choose(is_better, tried.mins, best.mins),
            )
    return best


def _by_magnitude(x: Tensor) -> Tensor:
    """Return an importance for weights that have none. As in ggml, large ones count for more."""
    magnitudes = x.abs()
    return magnitudes.mul_(reciprocal(magnitudes.mean(0))).add_(1)


def _one_for_each_block(step: Tensor, minimum: Tensor) -> Scales:
    one = step.new_ones(()).expand(*step.shape, 1)
    return Scales(_as_half(step)[..., None], _as_half(minimum)[..., None], one, one)


def search_scales(quantizer: Quantizer, x: Tensor, importance: Tensor | None) -> Scales:
    """Find the scales that leave the least error in `x`.

    As in ggml, Q8_0 needs no search, and the other legacy types get one only with importance.
    """
    is_legacy = not (quantizer.scale_levels or quantizer.codebook)
    if is_legacy and (importance is None or quantizer.levels[1] == 127):
        return _one_for_each_block(*_spanning(quantizer, x))
    # Importance may call for cutting an extreme off, so it gets a wider search.
    x, thorough = x.contiguous(), importance is not None
    importance = _by_magnitude(x) if importance is None else importance
    search = _search_step_and_minimum if quantizer.has_min else _search_step
    step, minimum = search(quantizer, x, importance, thorough)
    if quantizer.scale_levels:
        return _round_scales(quantizer, x, importance, step, minimum)
    return _one_for_each_block(step, minimum)
