"""Puts quants and scales into a block's named fields: the inverse of the functions in `formats.py`.

A `Codec` also says which values its format can hold, and that is all that `fitting.py` knows of it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ...quant.formats import FORMATS, Format
from ...quant.formats.i_quants import IQ4_VALUES
from ...quant.formats.reader import Codebook

Fields = dict[str, Tensor]


class Blocks(NamedTuple):
    """One row for each block. `q` counts from the lowest level, and `d` and `dmin` are float16.

    A weight is `d * scales * level - dmin * mins`. A format that lacks one of them ignores it.
    """

    q: Tensor
    d: Tensor
    dmin: Tensor
    scales: Tensor
    mins: Tensor


def _pack(values: Tensor, bits: int, span: int = 1) -> Tensor:
    """The low `bits` bits of each value, as `formats._unpack` reads them."""
    parts = (values & (2**bits - 1)).view(len(values), -1, 8 // bits, span).unbind(2)
    packed = parts[0]
    for number, part in enumerate(parts[1:], 1):
        packed = torch.add(packed, part, alpha=1 << number * bits)
    return packed.flatten(1)


def q4_0(x: Blocks) -> Fields:
    return {"d": x.d, "qs": _pack(x.q, 4, 16)}


def q4_1(x: Blocks) -> Fields:
    return q4_0(x) | {"m": -x.dmin}


def q5_0(x: Blocks) -> Fields:
    return q4_0(x) | {"qh": _pack(x.q >> 4, 1)}


def q5_1(x: Blocks) -> Fields:
    return q5_0(x) | {"m": -x.dmin}


def q8_0(x: Blocks) -> Fields:
    return {"d": x.d, "qs": x.q - 127}  # It wraps, to the bits of a signed byte.


def q2_k(x: Blocks) -> Fields:
    return {"scales": x.scales | x.mins << 4, "qs": _pack(x.q, 2, 32), "d": x.d, "dmin": x.dmin}


def q3_k(x: Blocks) -> Fields:
    scales = x.scales + 32
    return {
        "hmask": _pack(x.q >> 2, 1, 32),
        "qs": _pack(x.q, 2, 32),
        "scales_l": _pack(scales, 4, 8),
        "scales_h": _pack(scales >> 4, 2, 4),
        "d": x.d,
    }


def q4_k(x: Blocks) -> Fields:
    """`formats._with_k_scales` describes the twelve bytes of `scales`."""
    early = torch.cat([x.scales[:, :4], x.mins[:, :4]], 1)
    late = torch.cat([x.scales[:, 4:], x.mins[:, 4:]], 1)
    scales = torch.cat([early | (late & 48) << 2, _pack(late, 4, 4)], 1)
    return {"d": x.d, "dmin": x.dmin, "scales": scales, "qs": _pack(x.q, 4, 32)}


def q5_k(x: Blocks) -> Fields:
    return q4_k(x) | {"qh": _pack(x.q >> 4, 1, 32)}


def q6_k(x: Blocks) -> Fields:
    return {"ql": _pack(x.q, 4, 64), "qh": _pack(x.q >> 4, 2, 32), "scales": x.scales, "d": x.d}


def iq4_xs(x: Blocks) -> Fields:
    scales = x.scales + 32
    return q4_0(x) | {"scales_h": _pack(scales >> 4, 2), "scales_l": _pack(scales, 4)}


@dataclass(frozen=True)
class Quantizer:
    """How to write one block format.

    group: the number of weights that share a scale.
    levels: the lowest and the highest value that the scale multiplies.
    codebook: names the levels, where they are not all the integers between those two.
    has_min: whether a group has an offset too.
    scale_levels: the lowest and highest integer scale, where a block has several groups.
    """

    format: Format
    fields: Callable[[Blocks], Fields]
    group: int
    levels: tuple[int, int]
    codebook: Codebook | None = None
    has_min: bool = False
    scale_levels: tuple[int, int] | None = None

    def pack(self, blocks: Blocks) -> Tensor:
        assert self.format.struct is not None
        fields = self.fields(blocks)
        return torch.cat([fields[name].view(torch.uint8) for name in self.format.struct.fields], 1)


_ALL = (
    Quantizer(FORMATS[Type.Q4_0], q4_0, 32, (-8, 7)),
    Quantizer(FORMATS[Type.Q4_1], q4_1, 32, (0, 15), has_min=True),
    Quantizer(FORMATS[Type.Q5_0], q5_0, 32, (-16, 15)),
    Quantizer(FORMATS[Type.Q5_1], q5_1, 32, (0, 31), has_min=True),
    # llama.cpp's dot products take the absolute value of a quant, so -128 is never used.
    Quantizer(FORMATS[Type.Q8_0], q8_0, 32, (-127, 127)),
    Quantizer(FORMATS[Type.Q2_K], q2_k, 16, (0, 3), has_min=True, scale_levels=(0, 15)),
    Quantizer(FORMATS[Type.Q3_K], q3_k, 16, (-4, 3), scale_levels=(-32, 31)),
    Quantizer(FORMATS[Type.Q4_K], q4_k, 32, (0, 15), has_min=True, scale_levels=(0, 63)),
    Quantizer(FORMATS[Type.Q5_K], q5_k, 32, (0, 31), has_min=True, scale_levels=(0, 63)),
    Quantizer(FORMATS[Type.Q6_K], q6_k, 16, (-32, 31), scale_levels=(-128, 127)),
    Quantizer(FORMATS[Type.IQ4_NL], q4_0, 32, (-127, 113), IQ4_VALUES),
    Quantizer(FORMATS[Type.IQ4_XS], iq4_xs, 32, (-127, 113), IQ4_VALUES, scale_levels=(-32, 31)),
)

QUANTIZERS: dict[int, Quantizer] = {codec.format.qtype: codec for codec in _ALL}
