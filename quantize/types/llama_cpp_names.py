"""The roles of tensors with llama.cpp's names, which get the types that `llama-quantize` gives."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gguf import GGMLQuantizationType as Type

from ...families.names import split_block_number
from ..model import Weight
from .mixes import Mix, TensorPosition
from .rules import Role, Rules, float_type_of

# `tensor_allows_quantization`, for the architectures that ComfyUI has.
_UNQUANTIZED = re.compile(
    r"norm\.weight|ffn_gate_inp|attn_rel_b|ssm_conv1d|conv_dw|per_layer_model_proj"
    r"|position_embd|patch_embd|patch_merger|altup|laurel"
)


class LlamaCppRules(Rules):
    def __init__(self, weights: Mapping[str, Weight]) -> None:
        super().__init__(weights)
        self._blocks = 1 + max(split_block_number(name)[1] for name in weights)
        q, k = (weights.get(f"blk.0.attn_{x}.weight") for x in "qk")
        self._queries_per_key = q.shape[0] // k.shape[0] if q and k else 1
        self._output = "output.weight" if "output.weight" in weights else "token_embd.weight"

    def role(self, name: str) -> Role:
        is_matrix = len(self.weights[name].shape) > 1 and name.endswith(".weight")
        if not is_matrix or name.endswith("norm.weight"):
            return Role.VECTOR
        if _UNQUANTIZED.search(name):
            return Role.SENSITIVE
        return Role.EMBEDDING if name == self._output else Role.BLOCK

    def in_block(self, mix: Mix, name: str, has_importance: bool) -> Type:
        block = split_block_number(name)[1]
        at = TensorPosition(block, self._blocks, self._queries_per_key, has_importance)
        return mix.for_layer(name.split(".")[-2].removesuffix("_exps"), at)

    def unquantized(self, mix: Mix, name: str) -> Type:
        if self.role(name) == Role.VECTOR:
            return Type.F32
        is_converted = mix.is_float and "attn_rel_b" in name
        return mix.base if is_converted else float_type_of(self.weights[name])
