"""How a format's quants meet the activations in the CPU's integer kernels.

A run is the 16 or 32 columns over which neither a weight's scale nor a token's changes. Its share
of a result is `x_scale * (scale * sum(q * x) + offset * sum(x))`, in which both sums are integers.
So the weights keep their exact values, and only the activations are rounded.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from ..backends import torch_ops
from ..formats import Format
from ..samples import random_rows
from .instructions import IntegerUnit

# No run is longer, and every width is a multiple of it.
LONGEST_RUN = 32
# So many random blocks hold a format's smallest and its largest quant many times over.
_SAMPLED_BLOCKS = 1024


@dataclass(frozen=True)
class Layout:
    """All that the drivers know of a format. Formats that agree in it share their code.

    span: the largest quant less the smallest.
    shift: what is added to each quant, for an instruction that takes them unsigned.
    """

    unit: IntegerUnit
    run: int
    span: int
    shift: int
    has_offsets: bool


@functools.cache
def layout_of(fmt: Format, unit: IntegerUnit) -> Layout:
    blocks = torch.from_numpy(random_rows(fmt.qtype, _SAMPLED_BLOCKS, fmt.size))
    q, scales, offsets = torch_ops.read_blocks(blocks, fmt)
    smallest, largest = int(q.min()), int(q.max())
    span, run = largest - smallest, min(LONGEST_RUN, fmt.size // scales.shape[1])
    shift = 0 if unit.takes_signed(span) else -smallest
    return Layout(unit, run, span, shift, offsets is not None)
