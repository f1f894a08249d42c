"""The formats that can be written. Each is one function that puts quants and scales into fields.

These are the inverses of the functions in `quant/formats/`. The decorator says which values a
format can hold, and that is all that `scale_search.py` knows of it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ...quant.formats import FORMATS, Format
from ...quant.formats.i_quants import IQ4_VALUES
from ...quant.formats.reader import Codebook


class QuantizedBlocks(NamedTuple):
    """The quants and scales of some blocks, a row for each, before they are packed.

    `q` counts from the lowest level, and `d` and `dmin` are float16. A weight is
    `d * scales * level - dmin * mins`. A format that lacks one of them ignores it.
    """

    q: Tensor
    d: Tensor
    dmin: Tensor
    scales: Tensor
    mins: Tensor


Fields = dict[str, Tensor]
Packer = Callable[[QuantizedBlocks], Fields]


@dataclass(frozen=True)
class Quantizer:
    """How to write one block format.

    group: the number of weights that share a scale.
    levels: the lowest and the highest value that the scale multiplies.
    codebook: has the levels, where they are not all the integers between those two.
    has_min: whether a group has an offset too.
    scale_levels: the lowest and highest integer scale, where a block has several groups.
    fallback: the type for rows that are not whole blocks, as in llama.cpp's `tensor_type_fallback`.
    """

    format: Format
    packer: Packer
    group: int
    levels: tuple[int, int]
    codebook: Codebook | None = None
    has_min: bool = False
    scale_levels: tuple[int, int] | None = None
    fallback: Type | None = None

    def pack(self, blocks: QuantizedBlocks) -> Tensor:
        assert self.format.struct is not None
        fields = self.packer(blocks)
        return torch.cat([fields[name].view(torch.uint8) for name in self.format.struct.fields], 1)


QUANTIZERS: dict[int, Quantizer] = {}


def quantizer_for(qtype: Type, **properties: Any) -> Callable[[Packer], Packer]:
    """Register the function that packs `qtype`. The properties are those of `Quantizer`."""

    def register(packer: Packer) -> Packer:
        QUANTIZERS[qtype] = Quantizer(FORMATS[qtype], packer, **properties)
        return packer

    return register


def _pack(values: Tensor, bits: int, span: int = 1) -> Tensor:
    """Pack the low `bits` bits of each value, as the formats' `unpack` reads them."""
    parts = (values & (2**bits - 1)).view(len(values), -1, 8 // bits, span).unbind(2)
    packed = parts[0]
    for number, part in enumerate(parts[1:], 1):
        packed = torch.add(packed, part, alpha=1 << number * bits)
    return packed.flatten(1)


@quantizer_for(Type.Q4_0, group=32, levels=(-8, 7))
def q4_0(x: QuantizedBlocks) -> Fields:
    return {"d": x.d, "qs": _pack(x.q, 4, 16)}


@quantizer_for(Type.Q4_1, group=32, levels=(0, 15), has_min=True)
def q4_1(x: QuantizedBlocks) -> Fields:
    return q4_0(x) | {"m": -x.dmin}


@quantizer_for(Type.Q5_0, group=32, levels=(-16, 15))
def q5_0(x: QuantizedBlocks) -> Fields:
    return q4_0(x) | {"qh": _pack(x.q >> 4, 1)}


@quantizer_for(Type.Q5_1, group=32, levels=(0, 31), has_min=True)
def q5_1(x: QuantizedBlocks) -> Fields:
    return q5_0(x) | {"m": -x.dmin}


# llama.cpp's dot products take the absolute value of a quant, so -128 is never used.
@quantizer_for(Type.Q8_0, group=32, levels=(-127, 127))
def q8_0(x: QuantizedBlocks) -> Fields:
    return {"d": x.d, "qs": x.q - 127}  # It wraps, to the bits of a signed byte.


@quantizer_for(
    Type.Q2_K, group=16, levels=(0, 3), has_min=True, scale_levels=(0, 15), fallback=Type.Q4_0
)
def q2_k(x: QuantizedBlocks) -> Fields:
    return {"scales": x.scales | x.mins << 4, "qs": _pack(x.q, 2, 32), "d": x.d, "dmin": x.dmin}


@quantizer_for(Type.Q3_K, group=16, levels=(-4, 3), scale_levels=(-32, 31), fallback=Type.Q4_0)
def q3_k(x: QuantizedBlocks) -> Fields:
    scales = x.scales + 32
    return {
        "hmask": _pack(x.q >> 2, 1, 32),
        "qs": _pack(x.q, 2, 32),
        "scales_l": _pack(scales, 4, 8),
        "scales_h": _pack(scales >> 4, 2, 4),
        "d": x.d,
    }


@quantizer_for(
    Type.Q4_K, group=32, levels=(0, 15), has_min=True, scale_levels=(0, 63), fallback=Type.Q5_0
)
def q4_k(x: QuantizedBlocks) -> Fields:
    # `_with_k_scales` in `quant/formats/k_quants.py` describes the twelve bytes of `scales`.
    early = torch.cat([x.scales[:, :4], x.mins[:, :4]], 1)
    late = torch.cat([x.scales[:, 4:], x.mins[:, 4:]], 1)
    scales = torch.cat([early | (late & 48) << 2, _pack(late, 4, 4)], 1)
    return {"d": x.d, "dmin": x.dmin, "scales": scales, "qs": _pack(x.q, 4, 32)}


@quantizer_for(
    Type.Q5_K, group=32, levels=(0, 31), has_min=True, scale_levels=(0, 63), fallback=Type.Q5_1
)
def q5_k(x: QuantizedBlocks) -> Fields:
    return q4_k(x) | {"qh": _pack(x.q >> 4, 1, 32)}


@quantizer_for(Type.Q6_K, group=16, levels=(-32, 31), scale_levels=(-128, 127), fallback=Type.Q8_0)
def q6_k(x: QuantizedBlocks) -> Fields:
    return {"ql": _pack(x.q, 4, 64), "qh": _pack(x.q >> 4, 2, 32), "scales": x.scales, "d": x.d}


@quantizer_for(Type.IQ4_NL, group=32, levels=(-127, 113), codebook=IQ4_VALUES)
def iq4_nl(x: QuantizedBlocks) -> Fields:
    return q4_0(x)


@quantizer_for(
    Type.IQ4_XS,
    group=32,
    levels=(-127, 113),
    codebook=IQ4_VALUES,
    scale_levels=(-32, 31),
    fallback=Type.IQ4_NL,
)
def iq4_xs(x: QuantizedBlocks) -> Fields:
    scales = x.scales + 32
    return q4_0(x) | {"scales_h": _pack(scales >> 4, 2), "scales_l": _pack(scales, 4)}
