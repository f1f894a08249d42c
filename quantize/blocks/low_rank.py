"""GPTQ for a Hessian that is known only as a diagonal and a few directions.

A row's error e then costs sum(d * e**2) + |U @ e|**2. All that the columns still to come need to
know of those before them is U @ e, a few numbers. So they can be rounded many at a time, and no
matrix as large as the Hessian is ever made.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .packing import QUANTIZERS
from .rows import is_finite, pack_blocks, scales_for
from .scale_search import nearest_levels, nearest_quants, reciprocal

# A panel is this share of the columns that are left, which are to make up for its errors.
_PANEL_SHARE = 0.25


class LowRankGPTQ:
    """How errors are best passed on, for the Hessian `diag(diagonal) + directions.T @ directions`.

    panels: the columns that are rounded together, in their order.
    shares: for each column, how far it moves for each unit of error along the directions.
    importance: what an error in each column still costs once it has been passed on.
    """

    def __init__(self, diagonal: Tensor, directions: Tensor, device: torch.device) -> None:
        d, u = diagonal.cpu().double(), directions.cpu().double()
        shares, importance = torch.empty_like(u), torch.empty_like(d)
        # The columns that lie most along the directions go first, while many are left to help.
        left, panels = u.square().sum(0).argsort(descending=True), []
        while len(left):
            count = max(1, int(len(left) * _PANEL_SHARE))
            panels.append(left[:count])
            left = left[count:]
        # How well the columns from a panel on can undo an error along the directions.
        reach = torch.eye(len(u), dtype=torch.float64)
        for panel in reversed(panels):
            part = u[:, panel]
            importance[panel] = d[panel] + (part * torch.linalg.solve(reach, part)).sum(0)
            reach += (part / d[panel]) @ part.T
            shares[:, panel] = torch.linalg.solve(reach, part / d[panel])
        self.panels = [panel.to(device) for panel in panels]
        self.directions, self.shares, self.importance = (
            each.float().to(device) for each in (u, shares, importance)
        )


def quantize_with_low_rank_gptq(rows: Tensor, qtype: int, gptq: LowRankGPTQ) -> Tensor:
    """Quantize rows to a block format, and return their bytes, as `quantize_rows` does."""
    if not is_finite(rows):
        raise OverflowError
    quantizer = QUANTIZERS[qtype]
    scales = scales_for(quantizer, rows, gptq.importance)
    # From here on a column is a row, and each weight has its own step and minimum.
    steps, minimums = (
        each.repeat_interleave(quantizer.group, 1).view(rows.shape).T.contiguous()
        for each in (scales.step, scales.minimum)
    )
    shifted, q = minimums.add_(rows.T), torch.empty_like(steps, dtype=torch.uint8)
    along_directions = rows.new_zeros(len(gptq.directions), len(rows))
    for panel in gptq.panels:
        weights, step = shifted[panel], steps[panel]
        wanted = torch.addmm(weights, gptq.shares[:, panel].T, along_directions)
        wanted.mul_(reciprocal(step))
        q[panel] = nearest_quants(quantizer, wanted.clone())
        errors = weights.addcmul_(nearest_levels(quantizer, wanted), step, value=-1)
        along_directions.addmm_(gptq.directions[:, panel], errors)
    return pack_blocks(quantizer, q.T, scales)
