"""What is known of the inputs of a Linear, how it is gathered, and how it steers the rounding.

The Hessian, the sum of the inputs' outer products, would take far more memory than the model. Its
diagonal is llama.cpp's importance. Most of the rest lies along a few directions, such as the mean
input, and those are kept too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .blocks.low_rank import LowRankGPTQ, quantize_with_low_rank_gptq
from .blocks.packing import QUANTIZERS
from .blocks.rows import is_finite, quantize_rows

RANK = 16

# The directions are those of a few runs, so the diagonal is raised by this share of the whole.
_DAMPING = 0.05
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Importance:
    """The inputs of one Linear.

    squares: for each column, the sum of its squared inputs.
    directions: [rank, columns]. `directions.T @ directions` is a part of the Hessian.
    count: the number of inputs.
    """

    squares: Tensor
    directions: Tensor | None = None
    count: float = 1

    @property
    def rest(self) -> Tensor:
        """The part of the diagonal that the directions do not account for."""
        if self.directions is None:
            return self.squares
        return (self.squares - self.directions.square().sum(0)).clamp_(min=0)

    def output_squares(self, rows: Tensor) -> float:
        """Estimate the sum of the squared outputs of these rows, for inputs of a mean norm of 1."""
        total = max(self.squares.sum().item(), 1e-30)
        found = (rows.square().sum(0).cpu() * (self.rest / total)).sum()
        if self.directions is not None:
            found += (rows @ (self.directions / total**0.5).T.to(rows.device)).square().sum().cpu()
        return found.item()


def rounding(
    qtype: int, importance: Importance | None, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Return the function that quantizes rows of one weight, as well as its importance allows."""
    if importance is None or qtype not in QUANTIZERS:
        return functools.partial(quantize_rows, qtype=qtype)
    squares, mean = importance.squares, importance.squares.mean()
    if importance.directions is None or not mean > 0:
        return functools.partial(quantize_rows, qtype=qtype, importance=squares.to(device))
    # This is for columns that were never used. A few huge ones decide the mean, but not the median.
    least = 0.1 * squares.median() / mean + 1e-5
    diagonal = importance.rest / mean + _DAMPING * (squares / mean + least)
    gptq = LowRankGPTQ(diagonal, importance.directions / mean.sqrt(), device)
    return functools.partial(quantize_with_low_rank_gptq, qtype=qtype, gptq=gptq)


@functools.lru_cache(maxsize=16)
def _random_directions(width: int) -> Tensor:
    """Draw from a generator of its own, so that no sampler's noise changes."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(min(RANK, width), width, generator=generator, device="cpu") / width**0.5


def _nystrom(probes: Tensor, products: Tensor) -> Tensor:
    """Return orthogonal directions from `products = probes @ hessian`, by Nyström's method.

    They never account for more than the Hessian has, whatever the probes.
    """
    products = products.double()
    values, vectors = torch.linalg.eigh(products @ probes.double().T)
    # Below this lies only float32's rounding.
    roots = torch.where(values > 1e-5 * values[-1].abs(), values.rsqrt(), 0)
    directions = (vectors * roots).T @ products
    return (torch.linalg.eigh(directions @ directions.T)[1].T @ directions).float()


@torch.no_grad()
def with_inputs(known: Importance | None, x: Tensor) -> Importance | None:
    """Add one call's inputs, of any device and dtype. The result is in RAM.

    The directions so far are the probes, so each call is a step of the power method. A call that
    has overflowed is passed over.
    """
    width = x.shape[-1]
    noise, tokens = _random_directions(width), x.reshape(-1, width)
    before = known or Importance(torch.zeros_like(noise[0]), torch.zeros_like(noise), 0)
    assert before.directions is not None
    # The noise stands in for each direction that has not been found yet.
    least = 1e-3 * before.directions.norm().item() or 1.0
    probes = functional.normalize(before.directions + least * noise, dim=1, eps=1e-30)
    on_device, sums = probes.to(x.device), x.new_zeros(1 + len(probes), width, dtype=torch.float32)
    for part in tokens.split(max(1, _VALUES_AT_ONCE // width)):
        part = part.float()
        sums[0] += part.square().sum(0)
        sums[1:].addmm_((on_device @ part.T).float(), part)
    sums = sums.cpu()
    squares = before.squares + sums[0]
    products = sums[1:] + probes @ before.directions.T @ before.directions
    if not (len(tokens) and is_finite(squares) and is_finite(products)):
        return known
    return Importance(squares, _nystrom(probes, products), before.count + len(tokens))
