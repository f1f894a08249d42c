"""The roles of tensors that keep ComfyUI's names: a diffusion model's, a VAE's, some encoders'."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

import torch
from gguf import GGMLQuantizationType as Type

from ...container.types import BLOCK_SIZES
from ..blocks.packing import QUANTIZERS
from ..model import Weight
from .mixes import Mix, TensorPosition
from .rules import Role, Rules, float_type_of, has_whole_rows

_IN_A_BLOCK = re.compile(r"\.([0-9]+)\.(?:[0-9]+\.)?[A-Za-z]\w*\.(.+\.)?weight$")
# These have numbered layers too, but lead into the blocks or out of them.
_AROUND_THE_BLOCKS = re.compile(
    r"embed|_emb\.|^txt_in\.|refiner|caption_projection|final_layer|relative_attention_bias"
)
_MAY_BE_A_ROUTER = re.compile(r"\.(gate|router)\.weight$")
_TOKEN_EMBEDDING = re.compile(r"embed_tokens\w*\.weight$")
# A file does not tell these from a Linear or a Conv2d by their shape. They are transposed
# convolutions and layers of a model's own, which ComfyUI-GGUF does not replace.
_NOT_REPLACED = re.compile(
    r"\.(resize_layers\.[01]|dconv\w*|output_upscaling)\.|^motion_encoder\."
    r"|^(up_upscalers\.\d\.1|label_emb)\.weight"
)
# Audio VAEs have weight norm, whose `weight_v` has the values.
_CONVOLUTION_WEIGHTS = (".weight", ".weight_v", ".weight.original1")
_SMALL, _MOST_EXPERTS = 1024, 512
_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")

# The layers that llama.cpp's rules favour, under the names that ComfyUI's models have for them.
_LIKE_LLAMA_CPP = {
    "attn_v": re.compile(r"\.(to_v|v|v_proj|add_v_proj|w[12]v)\.weight$"),
    "attn_qkv": re.compile(r"\.(qkv|to_qkv)\.weight$"),
    "ffn_down": re.compile(r"(\.(down_proj|w2|fc2|layer2)|(mlp|ffn|net)\.2)\.weight$"),
}

# Each error in a layer around the blocks reaches the whole result. So those stay unquantized while
# they add at most this many bits to the model's mean, or this many bytes.
_SPARED_BITS, _SPARED_BYTES = 0.32, 8 << 20
# A convolution is dequantized at load, so it is quantized only where that shrinks the file much.
_MANY_CONVOLUTIONS = 0.05

# With blocks of 32, these are as large as the K-quant, or nearly so.
_AS_LARGE = {Type.Q4_K: Type.IQ4_NL, Type.IQ4_XS: Type.IQ4_NL, Type.Q5_K: Type.Q5_0}

# Far less than what BF16 itself has rounded away.
_NO_LOSS_TO_SPEAK_OF = 1e-5


class OriginalNameRules(Rules):
    """The rules of an encoder. Only the Linears in its blocks and its embedding are quantized."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        super().__init__(weights)
        self._matches = {name: found for name in weights if (found := _IN_A_BLOCK.search(name))}
        self._fits_f16: dict[tuple[str, float], bool] = {}
        self._blocks: Counter[str] = Counter()
        for name, match in self._matches.items():
            prefix = name[: match.start()]
            self._blocks[prefix] = max(self._blocks[prefix], int(match[1]) + 1)
        self._roles = {name: self._role_of(name, weight) for name, weight in weights.items()}

    def _is_in_a_block(self, name: str) -> bool:
        return name in self._matches and not _AROUND_THE_BLOCKS.search(name)

    def _role_of(self, name: str, weight: Weight) -> Role:
        axes = len(weight.shape)
        if axes < 2 or weight.size <= _SMALL:
            return Role.VECTOR
        is_replaced = name.endswith(".weight") and not _NOT_REPLACED.search(name)
        if not is_replaced or (axes not in (2, 4) and not self._is_experts(name)):
            return Role.OTHER_LAYER
        if axes == 4:
            return Role.CONVOLUTION
        if _TOKEN_EMBEDDING.search(name):
            return Role.EMBEDDING
        # A router has a row for each expert. The gate of an MLP or of attention has many more.
        if _MAY_BE_A_ROUTER.search(name) and weight.shape[0] <= min(
            weight.shape[-1] / 4, _MOST_EXPERTS
        ):
            return Role.OTHER_LAYER
        return Role.BLOCK if self._is_in_a_block(name) else Role.SENSITIVE

    def _is_experts(self, name: str) -> bool:
        return ".experts." in name

    def role(self, name: str) -> Role:
        return self._roles[name]

    def may_be_chosen(self, name: str) -> bool:
        return self.role(name) not in (Role.VECTOR, Role.OTHER_LAYER)

    def in_block(self, mix: Mix, name: str, has_importance: bool) -> Type:
        if (match := self._matches.get(name)) is None:
            return mix.base
        at = TensorPosition(int(match[1]), self._blocks[name[: match.start()]], 1, False)
        layer = next((layer for layer, p in _LIKE_LLAMA_CPP.items() if p.search(name)), "")
        return mix.for_layer(layer, at)

    def unquantized(self, mix: Mix, name: str) -> Type:
        weight, role = self.weights[name], self.role(name)
        if role == Role.CONVOLUTION and mix.is_float and self._is_in_a_block(name):
            return mix.base
        own = float_type_of(weight)
        # ComfyUI-GGUF reads BF16 only in vectors, and in the layers that it replaces.
        is_readable = own != Type.BF16 or len(weight.shape) < 2
        if self.may_be_chosen(name) or (is_readable and weight.type_name in _FLOAT_TYPES):
            return own
        tolerance = 0 if mix.is_float else _NO_LOSS_TO_SPEAK_OF
        if (name, tolerance) not in self._fits_f16:
            self._fits_f16[name, tolerance] = weight.is_held_by(torch.float16, tolerance)
        return Type.F16 if self._fits_f16[name, tolerance] else Type.F32


class DiffusionRules(OriginalNameRules):
    """The rules of a diffusion model, which is to have the size that its mix promises."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        super().__init__(weights)
        total = sum(weight.size for weight in weights.values())
        convolutions = self._with_role(Role.CONVOLUTION)
        if sum(weights[name].size for name in convolutions) > _MANY_CONVOLUTIONS * total:
            for name in convolutions:
                self._roles[name] = self._role_of_convolution(name)
        self._roles |= dict.fromkeys(self._too_large_to_spare(total), Role.EMBEDDING)

    def _is_experts(self, name: str) -> bool:
        return False

    def _with_role(self, role: Role) -> list[str]:
        return [name for name in self.weights if self._roles[name] == role]

    def _role_of_convolution(self, name: str) -> Role:
        """Spare the first and the last, and those with a filter for each channel."""
        has_few_channels = min(self.weights[name].shape[:2]) < 32
        return Role.CONVOLUTION if has_few_channels else Role.BLOCK

    def _too_large_to_spare(self, total: int) -> list[str]:
        """Return the largest layers around the blocks. Those of one size share their fate."""
        names = self._with_role(Role.SENSITIVE)
        spared, limit = 0, max(_SPARED_BITS / 8 * total, _SPARED_BYTES)
        for name in sorted(names, key=lambda name: self.weights[name].size):
            weight = self.weights[name]
            spared += weight.size * (4 if float_type_of(weight) == Type.F32 else 2)
            if spared > limit:
                return [other for other in names if self.weights[other].size >= weight.size]
        return []

    def fitted(self, qtype: Type, name: str) -> Type:
        """Keep rows whole if a type of that size can, because the kernels and int8 need that.

        Otherwise the blocks run on from row to row, as ComfyUI-GGUF's converter has them for SDXL.
        """
        weight, as_large = self.weights[name], _AS_LARGE.get(qtype, qtype)
        for each in (qtype, as_large):
            if has_whole_rows(each, weight):
                return each
        fallback = QUANTIZERS[qtype].fallback or qtype
        blocks = (t for t in (qtype, as_large, fallback) if weight.size % BLOCK_SIZES[t][0] == 0)
        return next(blocks, float_type_of(weight))


class VaeRules(DiffusionRules):
    """The rules of a VAE, which is mostly convolutions, with one, two or three spatial axes."""

    def _role_of(self, name: str, weight: Weight) -> Role:
        role = super()._role_of(name, weight)
        is_convolution = name.endswith(_CONVOLUTION_WEIGHTS) and len(weight.shape) > 2
        return Role.CONVOLUTION if is_convolution and role == Role.OTHER_LAYER else role
