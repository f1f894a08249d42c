"""Applies a mix and the user's `--tensor-type` to a model's tensors, by their roles."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ...container.types import BLOCK_SIZES
from ...errors import GGUFError, brief
from ..blocks.packing import QUANTIZERS
from ..model import Weight
from .mixes import MIXES, Mix

# ggml has no unsigned integers. The reader takes a tokenizer's bytes from any type.
_SIGNED = {"U8": "I16", "BOOL": "I8"}


class Role(Enum):
    """What decides a tensor's type. The value says that to a user."""

    BLOCK = "layers that the mix gives more bits, or whose rows are not whole blocks of 256"
    EMBEDDING = "embeddings and large layers outside the blocks, which get at least Q6_K"
    SENSITIVE = "small layers outside the blocks, which stay unquantized"
    CONVOLUTION = "convolutions, which stay unquantized"
    OTHER_LAYER = (
        "layers such as Conv1d, Conv3d and routers, which ComfyUI-GGUF cannot read quantized"
    )
    VECTOR = "norms and biases, which stay unquantized"


QUANTIZED_ROLES = (Role.BLOCK, Role.EMBEDDING)


class TensorType(NamedTuple):
    """One `--tensor-type`: the type of the tensors in whose name the pattern is found."""

    pattern: re.Pattern[str]
    qtype: Type


def has_whole_rows(qtype: int, weight: Weight) -> bool:
    return (weight.shape or (1,))[-1] % BLOCK_SIZES[qtype][0] == 0


def float_type_of(weight: Weight) -> Type:
    """Return the source's own float type, or F16 for a source that has fewer bits."""
    name = weight.type_in_file() if weight.type_in_file else weight.type_name
    if name in ("F32", "F16", "BF16"):
        return Type[name]
    return Type.F32 if name == "F64" else Type.F16


class Rules(ABC):
    """The rules for one way of naming tensors. `weights` have their names in the file."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self.weights = weights

    @abstractmethod
    def role(self, name: str) -> Role: ...

    @abstractmethod
    def in_block(self, mix: Mix, name: str, has_importance: bool) -> Type:
        """Return the type that a mix wants for a tensor of `Role.BLOCK`."""

    @abstractmethod
    def unquantized(self, mix: Mix, name: str) -> Type:
        """Return the type of a tensor whose role keeps it unquantized."""

    def fitted(self, qtype: Type, name: str) -> Type:
        """Return `qtype` if the rows are whole blocks of it, else its fallback or a float type."""
        weight = self.weights[name]
        candidates = (qtype, QUANTIZERS[qtype].fallback if qtype in QUANTIZERS else None)
        fitting = [each for each in candidates if each is not None and has_whole_rows(each, weight)]
        return fitting[0] if fitting else float_type_of(weight)

    def _type_of(self, mix: Mix, name: str, has_importance: bool) -> Type:
        weight, role = self.weights[name], self.role(name)
        if weight.holds_integers:
            return Type[_SIGNED.get(weight.type_name, weight.type_name)]
        if mix.base == Type.F32:
            return Type.F32
        if role == Role.BLOCK:
            return self.fitted(self.in_block(mix, name, has_importance), name)
        if role == Role.EMBEDDING:
            return self.fitted(mix.for_embeddings, name)
        return self.unquantized(mix, name)

    def types(self, mix_name: str, has_importance: bool = False) -> dict[str, Type]:
        mix = MIXES[mix_name]
        return {name: self._type_of(mix, name, has_importance) for name in self.weights}

    def may_be_chosen(self, name: str) -> bool:
        """Tell whether `--tensor-type` reaches a tensor."""
        return self.role(name) in QUANTIZED_ROLES

    def chosen_types(self, choices: Sequence[TensorType]) -> dict[str, Type]:
        """Return the types that the user has chosen. As in llama-quantize, the first match wins."""
        names = [
            n for n, w in self.weights.items() if self.may_be_chosen(n) and not w.holds_integers
        ]
        chosen: dict[str, Type] = {}
        for pattern, qtype in choices:
            if not (found := [name for name in names if pattern.search(name)]):
                example = f" Their names are like {brief(names[-1])}." if names else ""
                raise GGUFError(
                    "--tensor-type",
                    f"'{brief(pattern.pattern)}' matches no tensor that can be quantized",
                    f"Correct it, or leave it out.{example}",
                )
            chosen = {name: self.fitted(qtype, name) for name in found} | chosen
        return chosen
