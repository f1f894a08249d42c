"""GPTQ (Frantar et al., 2022): rounding that keeps a layer's output close.

Columns are rounded one after another, and those still to come make up for each one's error, as far
as their inputs move together with its input.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..progress import Tick, no_tick
from .packing import QUANTIZERS
from .rows import chunk_rows, pack_blocks, scales_for
from .scale_search import Scales, nearest_levels, nearest_quants, reciprocal

# Within this many columns the error is passed on at once, and beyond them by one matmul.
_PANEL = 128
_CHOLESKY_PANEL = 512


def _cholesky_in_place(matrix: Tensor, tick: Tick) -> Tensor:
    """Factor a matrix panel by panel. `torch.linalg.cholesky` cannot be cancelled, and copies."""
    for start in range(0, len(matrix), _CHOLESKY_PANEL):
        end = start + _CHOLESKY_PANEL
        panel = matrix[start:, start:end]
        panel.addmm_(matrix[start:, :start], matrix[start:end, :start].T, alpha=-1)
        top, below = panel[:_CHOLESKY_PANEL], panel[_CHOLESKY_PANEL:]
        top.copy_(torch.linalg.cholesky(top))
        below.copy_(torch.linalg.solve_triangular(top.T, below, upper=True, left=False))
        tick()
    return matrix.tril_()


class GPTQ:
    """How an error in each column is best passed on. It serves all weights that share an input.

    `hessian` is the sum of the inputs' outer products, with its diagonal raised.
    """

    def __init__(self, hessian: Tensor, tick: Tick = no_tick) -> None:
        # The columns that matter most go first, while there are many left to help them.
        self.order = hessian.diagonal().argsort(descending=True)
        backwards = self.order.flip(0)
        # With the Hessian as U @ U.T, an error E costs the squared norm of E @ U.
        upper = _cholesky_in_place(hessian[backwards[:, None], backwards], tick).flip(0, 1)
        diagonal = upper.diagonal().clone()
        self.shares = upper.div_(diagonal)
        # What an error in each column still costs once it has been passed on.
        self.importance = diagonal.square()[self.order.argsort()]


def quantize_with_gptq(weight: Tensor, qtype: int, gptq: GPTQ, tick: Tick = no_tick) -> Tensor:
    """Quantize a whole matrix to a block format with GPTQ, and return its rows of bytes."""
    quantizer, order, fitted = QUANTIZERS[qtype], gptq.order, []
    for chunk in weight.split(chunk_rows(weight.shape[1], weight.device)):
        fitted.append(scales_for(quantizer, chunk, gptq.importance))
        tick()
    scales = Scales(*map(torch.cat, zip(*fitted, strict=True)))
    steps, minimums = scales.step.T.contiguous(), scales.minimum.T.contiguous()
    per_step, groups = reciprocal(steps), (order // quantizer.group).tolist()

    # From here on a column is a row. `errors` holds the weights until each is rounded.
    errors = weight.T[order]
    q = torch.empty_like(errors, dtype=torch.uint8)
    for start in range(0, len(order), _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = torch.addmm(errors[panel], gptq.shares[:start, panel].T, errors[:start])
        for at, column in enumerate(range(start, start + len(wanted))):
            group = groups[column]
            values = wanted[at].addmv_(errors[start:column].T, gptq.shares[start:column, column])
            in_steps = values.add_(minimums[group]).mul_(per_step[group])
            levels = nearest_levels(quantizer, in_steps.clone())
            errors[column].add_(minimums[group]).addcmul_(levels, steps[group], value=-1)
        q[panel] = nearest_quants(quantizer, wanted)
        tick()
    return pack_blocks(quantizer, q[order.argsort()].T, scales)
