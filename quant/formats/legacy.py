"""The formats whose block is plain integers with one scale, and at most one minimum."""

from __future__ import annotations

import numpy as np
from gguf import GGMLQuantizationType as Type

from ...container.types import NewerType
from .fields import half, u8
from .reader import Block, BlockValues, Codebook, Reader, Vector, bits_of, unpack
from .registry import block_format

# The eight bits of each byte, the lowest first.
BITS = Codebook("bits", lambda: bits_of(np.arange(256)))


@block_format(Type.Q1_0, d=half, qs=u8(16))
def q1_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(r.lookup(BITS, x.qs) * 2 - 1, x.d)


@block_format(NewerType.Q2_0, d=half, qs=u8(16))
def q2_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(unpack(r, x.qs, 2) - 1, x.d)


@block_format(Type.Q4_0, d=half, qs=u8(16))
def q4_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(unpack(r, x.qs, 4, 16) - 8, x.d)


@block_format(Type.Q4_1, d=half, m=half, qs=u8(16))
def q4_1(r: Reader, x: Block) -> BlockValues:
    return BlockValues(unpack(r, x.qs, 4, 16), x.d, x.m)


def _five_bits(r: Reader, x: Block) -> Vector:
    return unpack(r, x.qs, 4, 16) | r.lookup(BITS, x.qh) << 4


@block_format(Type.Q5_0, d=half, qh=u8(4), qs=u8(16))
def q5_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(_five_bits(r, x) - 16, x.d)


@block_format(Type.Q5_1, d=half, m=half, qh=u8(4), qs=u8(16))
def q5_1(r: Reader, x: Block) -> BlockValues:
    return BlockValues(_five_bits(r, x), x.d, x.m)


@block_format(Type.Q8_0, d=half, qs=u8(32))
def q8_0(r: Reader, x: Block) -> BlockValues:
    return BlockValues(x.qs, x.d)
