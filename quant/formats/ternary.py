"""The formats for models whose weights are -1, 0 or 1 times a scale."""

from __future__ import annotations

from gguf import GGMLQuantizationType as Type

from .fields import half, u8
from .reader import Block, BlockValues, Reader, unpack
from .registry import block_format


@block_format(Type.TQ1_0, qs=u8(48), qh=u8(4), d=half)
def tq1_0(r: Reader, x: Block) -> BlockValues:
    # A byte is a base-3 fraction of five digits, or four in `qh`. Times 3, it drops the first.
    runs = ((x.qs[..., :32], 5), (x.qs[..., 32:], 5), (x.qh, 4))
    fractions = r.join(*(run * 3**digit for run, digits in runs for digit in range(digits)))
    return BlockValues((r.to_int32(fractions) * 3 >> 8) - 1, x.d)


@block_format(Type.TQ2_0, qs=u8(64), d=half)
def tq2_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(unpack(r, x.qs, 2, 32) - 1, x.d)
