"""The values of `--type`.

They mirror `llama_tensor_get_type` in `llama-quant.cpp`, without its cases for Falcon, Mixtral and
70B models.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from ...container.types import BLOCK_SIZES
from ..blocks.packing import QUANTIZERS


class TensorPosition(NamedTuple):
    """Where a tensor is, and what else llama.cpp's rules ask."""

    block: int
    blocks: int
    queries_per_key: int
    has_importance: bool

    @property
    def is_early(self) -> bool:
        return self.block < self.blocks // 8

    @property
    def gets_more_bits(self) -> bool:
        """llama.cpp's `use_more_bits`: the first and last eighth, and every third block between."""
        is_late = self.block >= 7 * self.blocks // 8
        return self.is_early or is_late or (self.block - self.blocks // 8) % 3 == 2


# The type of one kind of layer, or None for the mix's own.
Rule = Callable[[TensorPosition], Type | None]


class Mix(NamedTuple):
    """A value of `--type`. `rules` has the layers that get more bits, by llama.cpp's names."""

    base: Type
    rules: Mapping[str, Rule] = {}

    @property
    def is_float(self) -> bool:
        return self.base not in QUANTIZERS

    @property
    def for_embeddings(self) -> Type:
        return self.base if self.is_float or self.base == Type.Q8_0 else Type.Q6_K

    def for_layer(self, layer: str, at: TensorPosition) -> Type:
        rule = self.rules.get(layer)
        return (rule(at) if rule else None) or self.base


def bits_of(qtype: int) -> float:
    size, nbytes = BLOCK_SIZES[qtype]
    return 8 * nbytes / size


def _always(qtype: Type) -> Rule:
    return lambda at: qtype


def _q6_k_for_more_bits(at: TensorPosition) -> Type | None:
    return Type.Q6_K if at.gets_more_bits else None


def _early_with_importance(qtype: Type) -> dict[str, Rule]:
    return {"ffn_down": lambda at: qtype if at.is_early and at.has_importance else None}


_K_M = {"attn_v": _q6_k_for_more_bits, "ffn_down": _q6_k_for_more_bits}
_IQ4: dict[str, Rule] = {
    "attn_v": lambda at: Type.Q5_K if at.queries_per_key >= 4 else None,
    "ffn_down": lambda at: Type.Q5_K if at.is_early and not at.has_importance else None,
}

# llama.cpp's mixes, but for those that are only a quant type under its own name.
_NAMED_MIXES = {
    "F32": Mix(Type.F32),
    "F16": Mix(Type.F16),
    "BF16": Mix(Type.BF16),
    "Q5_K_M": Mix(Type.Q5_K, _K_M | {"attn_qkv": _always(Type.Q6_K)}),
    "Q5_K_S": Mix(Type.Q5_K),
    "Q5_0": Mix(Type.Q5_0, _early_with_importance(Type.Q5_1)),
    "Q4_K_M": Mix(Type.Q4_K, _K_M | {"attn_qkv": _always(Type.Q5_K)}),
    "Q4_K_S": Mix(
        Type.Q4_K,
        {
            "attn_v": lambda at: Type.Q5_K if at.block < 4 else None,
            "ffn_down": lambda at: Type.Q5_K if at.is_early else None,
        },
    ),
    "Q4_0": Mix(Type.Q4_0, _early_with_importance(Type.Q4_1)),
    "IQ4_NL": Mix(Type.IQ4_NL, _IQ4),
    "IQ4_XS": Mix(Type.IQ4_XS, _IQ4),
    "Q3_K_L": Mix(
        Type.Q3_K,
        dict.fromkeys(("attn_v", "attn_output", "ffn_down"), _always(Type.Q5_K))
        | {"attn_qkv": _always(Type.Q4_K)},
    ),
    "Q3_K_M": Mix(
        Type.Q3_K,
        {
            "attn_v": lambda at: Type.Q5_K if at.block < 2 else Type.Q4_K,
            "ffn_down": lambda at: Type.Q5_K if at.block < at.blocks // 16 else Type.Q4_K,
            "attn_output": _always(Type.Q4_K),
            "attn_qkv": _always(Type.Q4_K),
        },
    ),
    "Q3_K_S": Mix(Type.Q3_K),
    "Q2_K": Mix(
        Type.Q2_K,
        {
            "attn_v": lambda at: Type.Q4_K if at.queries_per_key >= 4 else Type.Q3_K,
            "ffn_down": _always(Type.Q3_K),
            "attn_output": _always(Type.Q3_K),
        },
    ),
    "Q2_K_S": Mix(
        Type.Q2_K,
        {
            "attn_v": lambda at: Type.Q4_K if at.queries_per_key >= 4 else None,
            "ffn_down": lambda at: Type.Q4_K if at.is_early else None,
        },
    ),
}


def _all_mixes() -> dict[str, Mix]:
    """Return the named mixes, and a plain one for each other quantizer, by falling size."""
    bases = {mix.base for mix in _NAMED_MIXES.values()}
    plain = {Type(qtype).name: Mix(Type(qtype)) for qtype in QUANTIZERS if qtype not in bases}
    mixes = _NAMED_MIXES | plain
    return dict(sorted(mixes.items(), key=lambda item: -bits_of(item[1].base)))


MIXES = _all_mixes()
ALIASES = {name.removesuffix("_M"): name for name in MIXES if name.endswith("_M")}

# What `--size` starts from, with the least error first. The others lose to one of these.
BY_QUALITY = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_XS"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "Q2_K_S"),
)


def file_type(mix_name: str) -> int:
    return LlamaFileType["ALL_F32" if mix_name == "F32" else f"MOSTLY_{mix_name}"].value
