"""How a format's quants meet the activations in the CPU's integer kernels.

A run is the columns over which neither a weight's scale nor a token's changes. Its share of a
result is `x_scale * (scale * sum(q * x) + offset * sum(x))`, in which both sums are integers.

With a format's own runs of 16 or 32, the weights keep their values. A block of 256 may instead be
folded: rounded to bytes with one scale and no offset, which lets its runs be longer.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from ..backends import torch_ops
from ..formats import Format
from ..formats.reader import BlockValues
from ..samples import random_rows
from .instructions import Instruction, IntegerUnit

# No format's own run is longer, and every width is a multiple of it.
LONGEST_RUN = 32
# Longer runs are faster, but a token's largest value then coarsens more of its others. At 128, real
# weights in Q4_K_M lose over a twentieth more than they do in exact.
_FOLDED_BLOCK, FOLDED_RUN = 256, 64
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
def quant_range(fmt: Format) -> tuple[int, int]:
    q = _sampled_blocks(fmt).q
    return int(q.min()), int(q.max())


def _sampled_blocks(fmt: Format) -> BlockValues:
    blocks = torch.from_numpy(random_rows(fmt.qtype, _SAMPLED_BLOCKS, fmt.size))
    return torch_ops.read_blocks(blocks, fmt)


@functools.cache
def own_layout(fmt: Format, unit: IntegerUnit) -> Layout:
    (smallest, largest), (_, scales, offsets) = quant_range(fmt), _sampled_blocks(fmt)
    span, run = largest - smallest, min(LONGEST_RUN, fmt.size // scales.shape[1])
    shift = 0 if unit.takes_signed(span) else -smallest
    return Layout(unit, run, span, shift, offsets is not None)


def tile_layout(fmt: Format, unit: IntegerUnit) -> Layout:
    """Return the layout for many tokens, over which the cost of folding is spread.

    Plain AVX2 gains nothing from it, since it multiplies narrow quants faster than whole bytes.
    """
    if fmt.size != _FOLDED_BLOCK or unit.instruction is Instruction.VPMADDUBSW:
        return own_layout(fmt, unit)
    return Layout(unit, FOLDED_RUN, 255, 0 if unit.takes_signed(255) else 128, has_offsets=False)
