"""What llama.cpp's converter does to the weights of a projector (mmproj), in both directions."""

from __future__ import annotations

import math

import numpy as np

from ..container import GGUFMetadata
from .editable_weights import EditableWeights
from .steps import Step

# Gemma 4's towers clamp the input and the output of their Linears to these.
CLIP_LIMIT_SUFFIXES = ("input_min", "input_max", "output_min", "output_max")

_PATCH_EMBEDDING = "v.patch_embd.weight"


def _transposed_order(a: int, b: int) -> np.ndarray:
    """Return the order of a * b values after viewing them as [a, b] and exchanging the axes."""
    return np.arange(a * b).reshape(a, b).T.flatten()


class SplitVisionQKV(Step):
    """`Qwen2VLVisionModel.modify_tensors` cuts the fused QKV into three equal parts."""

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name, block, suffix in weights.layers("attn_qkv"):
            third = len(weights[name]) // 3
            weights.split(name, {f"{block}attn_{part}.{suffix}": third for part in "qkv"})

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for _, block, suffix in weights.layers("attn_q"):
            parts = [f"{block}attn_{part}.{suffix}" for part in "qkv"]
            weights.cat(parts, f"{block}attn_qkv.{suffix}")


class SplitPatchFrames(Step):
    """Qwen's patch embedding is a Conv3d over two frames, and is stored as a Conv2d for each.

    See `modify_tensors` in `Qwen2VLVisionModel` and `Qwen3VLVisionModel`.
    """

    _FRAMES = (_PATCH_EMBEDDING, f"{_PATCH_EMBEDDING}.1")

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        if _PATCH_EMBEDDING in weights:
            weights.update(zip(self._FRAMES, weights[_PATCH_EMBEDDING].unbind(2), strict=True))

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        weights.stack(self._FRAMES, _PATCH_EMBEDDING, axis=2)


class NumberDeepstackByLayer(Step):
    """`Qwen3VLVisionModel.modify_tensors` numbers each deepstack merger by the layer it reads.

    The original model numbers them 0, 1 and 2.
    """

    def _numbers(self, weights: EditableWeights) -> dict[str, int]:
        names = [name for name in weights if name.startswith("v.deepstack.")]
        return {name: int(name.split(".")[2]) for name in names}

    def _renumber(self, weights: EditableWeights, new_numbers: dict[int, int]) -> None:
        new_names = {}
        for name, number in self._numbers(weights).items():
            _, _, _, rest = name.split(".", 3)
            new_names[name] = f"v.deepstack.{new_numbers[number]}.{rest}"
        weights.rename(new_names)

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        layers = np.flatnonzero(hparams.metadata["clip.vision.is_deepstack_layers"]).tolist()
        self._renumber(weights, dict(enumerate(layers)))

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        layers = sorted(set(self._numbers(weights).values()))
        self._renumber(weights, {layer: number for number, layer in enumerate(layers)})


class UnsqueezeClipLimits(Step):
    """`Gemma4VisionAudioModel.modify_tensors` stores each scalar as a vector of one."""

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in(*CLIP_LIMIT_SUFFIXES):
            weights[name] = weights[name].reshape(1)

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in(*CLIP_LIMIT_SUFFIXES):
            weights[name] = weights[name].reshape(())


class SoftplusPerDimScale(Step):
    """`Gemma4VisionAudioModel.modify_tensors` applies the audio tower's softplus in advance."""

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in("per_dim_scale.weight"):
            weights[name] = weights.dense(name).double().exp().log1p().float()

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in("per_dim_scale.weight"):
            weights[name] = weights.dense(name).double().expm1().log().float()


class PatchLinearAsConv(Step):
    """`Gemma4VisionAudioModel.modify_tensors` stores the Linear over a patch as a Conv2d."""

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        if (weight := weights.get(_PATCH_EMBEDDING)) is not None:
            side = math.isqrt(weight.shape[1] // 3)
            weights[_PATCH_EMBEDDING] = weight.unflatten(1, (side, side, 3)).permute(0, 3, 1, 2)

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        weights[_PATCH_EMBEDDING] = weights.dense(_PATCH_EMBEDDING).permute(0, 2, 3, 1).flatten(1)


class TransposePositions(Step):
    """`Gemma4UnifiedVisionAudioModel.modify_tensors` swaps two axes of the position embedding."""

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in("v.position_embd.weight"):
            weights[name] = weights.dense(name).transpose(0, 1).contiguous()

    from_gguf = to_gguf


class PatchChannelsFirst(Step):
    """`Gemma4UnifiedVisionAudioModel.modify_tensors` orders a patch's values colour by colour.

    The original model has them pixel by pixel.
    """

    _OVER_A_PATCH = (_PATCH_EMBEDDING, "v.patch_norm.1.weight", "v.patch_norm.1.bias")

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in(*self._OVER_A_PATCH):
            count = weights[name].shape[-1]
            weights[name] = weights.dense(name)[..., _transposed_order(count // 3, 3)]

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in(*self._OVER_A_PATCH):
            count = weights[name].shape[-1]
            weights[name] = weights.dense(name)[..., _transposed_order(3, count // 3)]
