"""Gives each tensor its type.

For llama.cpp's names it mirrors `llama_tensor_get_type` in `llama-quant.cpp`, without its cases for
Falcon, Mixtral and 70B models.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from ..container.types import BLOCK_SIZES
from ..families.detect import FileKind
from ..families.names import split_block_number
from .blocks.packing import QUANTIZERS
from .model import Model, Weight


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

    def weights_per_byte(name: str) -> float:
        size, nbytes = BLOCK_SIZES[mixes[name].base]
        return size / nbytes

    return {name: mixes[name] for name in sorted(mixes, key=weights_per_byte)}


MIXES = _all_mixes()
ALIASES = {name.removesuffix("_M"): name for name in MIXES if name.endswith("_M")}

# What `--size` chooses from, with the least error first. The others lose to one of these.
BY_QUALITY = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_XS"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "Q2_K_S"),
)

# `tensor_allows_quantization`, for the architectures that ComfyUI has.
_UNQUANTIZED_IN_LLAMA_CPP = re.compile(
    r"norm\.weight|ffn_gate_inp|attn_rel_b|ssm_conv1d|conv_dw|per_layer_model_proj"
    r"|position_embd|patch_embd|patch_merger|altup|laurel"
)

# Under original names, only a layer inside a numbered block is quantized. What leads into the
# blocks and out of them is small, and each error there reaches the whole result.
_IN_A_BLOCK = re.compile(r"\.([0-9]+)\.(?:[0-9]+\.)?[A-Za-z]\w*\.(.+\.)?weight$")
_SENSITIVE = re.compile(
    r"embed|_emb\.|^txt_in\.|refiner|caption_projection|final_layer|\.(gate|router)\.weight$"
    r"|relative_attention_bias"
)
_TOKEN_EMBEDDING = re.compile(r"embed_tokens\w*\.weight$")
_SMALL = 1024

# The layers that llama.cpp's rules favour, under the names that ComfyUI's models have for them.
_LIKE_LLAMA_CPP = {
    "attn_v": re.compile(r"\.(to_v|v|v_proj|add_v_proj|w[12]v)\.weight$"),
    "attn_qkv": re.compile(r"\.(qkv|to_qkv)\.weight$"),
    "ffn_down": re.compile(r"(\.(down_proj|w2|fc2|layer2)|(mlp|ffn|net)\.2)\.weight$"),
}

# ggml has no unsigned integers. The reader takes a tokenizer's bytes from any type.
_SIGNED = {"U8": "I16", "BOOL": "I8"}


def file_type(mix_name: str) -> int:
    return LlamaFileType["ALL_F32" if mix_name == "F32" else f"MOSTLY_{mix_name}"].value


def _fits(qtype: Type, weight: Weight) -> bool:
    return weight.shape[-1] % BLOCK_SIZES[qtype][0] == 0


def _unquantized(weight: Weight) -> Type:
    """Return the source's own float type, or F16 for a source that has fewer bits."""
    if weight.type_name in ("F32", "F16", "BF16"):
        return Type[weight.type_name]
    return Type.F32 if weight.type_name == "F64" else Type.F16


def _with_fallback(qtype: Type, weight: Weight) -> Type:
    """Return `qtype` if the rows are whole blocks of it, else its fallback, else a float type."""
    candidates = (qtype, QUANTIZERS[qtype].fallback if qtype in QUANTIZERS else None)
    fitting = (each for each in candidates if each is not None and _fits(each, weight))
    return next(fitting, _unquantized(weight))


def _is_float(mix: Mix) -> bool:
    return BLOCK_SIZES[mix.base][0] == 1


def _by_rule(mix: Mix, layer: str, at: TensorPosition, weight: Weight) -> Type:
    rule = mix.rules.get(layer)
    return _with_fallback((rule(at) if rule else None) or mix.base, weight)


def _for_embedding(mix: Mix, weight: Weight) -> Type:
    return _with_fallback(
        mix.base if _is_float(mix) or mix.base == Type.Q8_0 else Type.Q6_K, weight
    )


def _as_llama_cpp(
    mix: Mix, weights: Mapping[str, Weight], has_importance: bool
) -> Callable[[str, Weight], Type]:
    blocks = 1 + max(split_block_number(name)[1] for name in weights)
    rows = [weights.get(f"blk.0.attn_{x}.weight") for x in "qk"]
    queries_per_key = rows[0].shape[0] // rows[1].shape[0] if rows[0] and rows[1] else 1
    output = "output.weight" if "output.weight" in weights else "token_embd.weight"

    def type_of(name: str, weight: Weight) -> Type:
        if len(weight.shape) < 2 or not name.endswith(".weight") or name.endswith("norm.weight"):
            return Type.F32
        if _UNQUANTIZED_IN_LLAMA_CPP.search(name):
            return mix.base if _is_float(mix) and "attn_rel_b" in name else _unquantized(weight)
        if name == output:
            return _for_embedding(mix, weight)
        at = TensorPosition(split_block_number(name)[1], blocks, queries_per_key, has_importance)
        return _by_rule(mix, name.split(".")[-2].removesuffix("_exps"), at, weight)

    return type_of


def _with_original_names(
    mix: Mix, model: Model, weights: Mapping[str, Weight]
) -> Callable[[str, Weight], Type]:
    matches = {name: match for name in weights if (match := _IN_A_BLOCK.search(name))}
    blocks: dict[str, int] = {}
    for name, match in matches.items():
        prefix = name[: match.start()]
        blocks[prefix] = max(blocks.get(prefix, 0), int(match[1]) + 1)

    def type_of(name: str, weight: Weight) -> Type:
        # ComfyUI-GGUF reads BF16 only in the layers that it replaces, which Conv3d is not among.
        is_experts = model.kind == FileKind.ENCODER and ".experts." in name
        if len(weight.shape) < 2 or weight.size <= _SMALL:
            return Type.F32
        if not name.endswith(".weight") or (len(weight.shape) not in (2, 4) and not is_experts):
            return Type.F16 if weight.type_name == "F16" else Type.F32
        if model.kind == FileKind.ENCODER and _TOKEN_EMBEDDING.search(name):
            return _for_embedding(mix, weight)
        if name not in matches or _SENSITIVE.search(name):
            return _unquantized(weight)
        if len(weight.shape) == 4:
            return mix.base if _is_float(mix) else _unquantized(weight)
        match = matches[name]
        at = TensorPosition(int(match[1]), blocks[name[: match.start()]], 1, False)
        layer = next((layer for layer, p in _LIKE_LLAMA_CPP.items() if p.search(name)), "")
        return _by_rule(mix, layer, at, weight)

    return type_of


def choose_types(
    mix_name: str, model: Model, weights: Mapping[str, Weight], has_importance: bool = False
) -> dict[str, Type]:
    """Return the type of each of the model's `weights`, which have their names in the file."""
    mix = MIXES[mix_name]
    if model.kind == FileKind.PROJECTOR or "token_embd.weight" in weights:
        type_of = _as_llama_cpp(mix, weights, has_importance)
    else:
        type_of = _with_original_names(mix, model, weights)
    types = {}
    for name, weight in weights.items():
        if weight.holds_integers:
            types[name] = Type[_SIGNED.get(weight.type_name, weight.type_name)]
        else:
            types[name] = Type.F32 if mix.base == Type.F32 else type_of(name, weight)
    return types
