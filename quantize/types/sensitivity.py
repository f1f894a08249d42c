"""Measures how much an error in each of an encoder's matrices changes its conditioning.

A random direction is sent back from the output. The squared norm of a weight's gradient is then,
on average, what random errors in that weight add to the output's squared error. So one pass back
measures every weight.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...families.readings import Reading
from .. import running
from ..conditioning import read_batches, readings_of, scales_of
from ..llama_cpp_weights import name_in_file
from ..model import Model

_TOKENS = 512


class _MeasuredLinear(torch.autograd.Function):
    """A Linear that keeps no weight for the way back, and reports its weight's gradient there."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        load: Callable[[], Tensor],
        report: Callable[[float], None],
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.load, ctx.report = load, report
        return x @ load().T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (x,), weight = ctx.saved_tensors, ctx.load()
        # The squared norm of `gradient.T @ x`, which would be as large as the weight.
        squared_norm = ((gradient @ gradient.T) * (x @ x.T)).sum()
        ctx.report((squared_norm * weight.norm().square() / weight.numel()).item())
        return gradient @ weight, None, None


def _for_one_reading(model: Model, reading: Reading, device: torch.device) -> dict[str, float]:
    found: dict[str, float] = {}

    def linear(key: str, x: Tensor) -> Tensor:
        load = functools.partial(model.weights[key].values, device)
        return _MeasuredLinear.apply(x, load, functools.partial(found.__setitem__, key))

    # Every fifth is of all kinds and lengths.
    prompts = running.built_in_prompts("calibration")[::5]
    _, batch, attended, read = next(read_batches(model, prompts, reading, _TOKENS))
    network, ids = running.network_for(model, batch, device, linear)
    # It has only the rows that these prompts use. T5's own is in its encoder.
    embedding = network._modules.get("encoder", network).embed_tokens.weight.requires_grad_()
    for block in running.blocks_of(network):  # Only one block's activations are kept at a time.
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    generator, total = torch.Generator().manual_seed(0), torch.zeros((), device=device)
    for states in running.states_of(network, ids, attended, reading.layers):
        scaled = (states / scales_of(states, reading))[read.to(device)]
        total = total + (scaled * torch.randn(scaled.shape, generator=generator).to(device)).sum()
    model.require_finite("that the encoder gives", total.detach())
    total.backward()
    by_row = embedding.grad.square().sum(1) * embedding.detach().square().mean(1)
    found[running.embedding_key_of(model)] = by_row.sum().item()
    return found


def sensitivities(model: Model, device: torch.device) -> dict[str, list[float]]:
    """Return each matrix's share of the squared error, if all had the same relative error.

    The keys are its names in the file. It has a share for each way in which the encoder is read.
    """
    assert model.family
    with torch.inference_mode(False), torch.enable_grad():
        found = [_for_one_reading(model, reading, device) for reading in readings_of(model)]
    totals = [sum(each.values()) or 1.0 for each in found]
    # The first reading goes through every layer.
    return {
        name_in_file(model.family, key): [
            each.get(key, 0) / total for each, total in zip(found, totals, strict=True)
        ]
        for key in found[0]
    }
