"""Repairs that only reading needs. A writer never runs these backwards.

Each turns a variant that is found in published files into the plain form. They run before the
converter's steps are undone, and do nothing to a file that does not need them.
"""

from __future__ import annotations

from collections.abc import Callable

from ..container import GGUFMetadata
from .editable_weights import EditableWeights
from .vision_steps import SplitVisionQKV

Fixup = Callable[[EditableWeights, GGUFMetadata], None]


def fold_nvfp4_scales(weights: EditableWeights, hparams: GGUFMetadata) -> None:
    """Multiply each NVFP4 weight by its `.scale`, and drop its `.input_scale`.

    `ModelBase._repack_nvfp4` writes both, each for the whole tensor. The second is for quantized
    activations, so it has no use here. This runs for every family.
    """
    for name in weights.ending_in(".scale", ".input_scale"):
        target = name.rpartition(".")[0] + ".weight"
        if target in weights and weights[name].numel() == 1:
            if name.endswith(".scale"):
                weights.scale(target, weights.dense(name).item())
            del weights[name]


def _split_fused_qkv(weights: EditableWeights, queries_per_output: int) -> None:
    for name, block, suffix in weights.layers("attn_qkv"):
        # A block of linear attention has no `attn_output`, and its `attn_qkv` is meant to be fused.
        if (output := weights.get(f"{block}attn_output.weight")) is None:
            continue
        rows, q_rows = len(weights[name]), output.shape[1] * queries_per_output
        kv_rows, left_over = divmod(rows - q_rows, 2)
        if kv_rows < 1 or left_over:
            raise ValueError(f"{name} has {rows} rows, of which {q_rows} are queries")
        counts = {"q": q_rows, "k": kv_rows, "v": kv_rows}
        weights.split(name, {f"{block}attn_{part}.{suffix}": counts[part] for part in counts})


def split_fused_qkv(weights: EditableWeights, hparams: GGUFMetadata) -> None:
    """Split a fused `attn_qkv` into Q, K and V. llama.cpp reads it, and some files have it."""
    _split_fused_qkv(weights, queries_per_output=1)


def split_fused_gated_qkv(weights: EditableWeights, hparams: GGUFMetadata) -> None:
    """Split Qwen3.5's fused `attn_qkv`, whose queries carry a gate of their own size."""
    _split_fused_qkv(weights, queries_per_output=2)


def join_vision_qkv(weights: EditableWeights, hparams: GGUFMetadata) -> None:
    """Join a tower's separate Q, K and V into one `attn_qkv`.

    The converter leaves Qwen3-VL's QKV fused, but llama.cpp reads it in three parts too.
    """
    SplitVisionQKV().from_gguf(weights, hparams)


def split_merged_patch_frames(weights: EditableWeights, hparams: GGUFMetadata) -> None:
    """Split Ollama's patch embedding into one Conv2d for each frame.

    Ollama stores Qwen's Conv3d with its first two axes merged.
    """
    name = "v.patch_embd.weight"
    if f"{name}.1" not in weights and weights[name].shape[1:2] == (2,):
        weights[name], weights[f"{name}.1"] = weights.dense(name).unflatten(0, (-1, 3)).unbind(2)


def unswap_ffn(weights: EditableWeights, hparams: GGUFMetadata) -> None:
    """Exchange `ffn_up` and `ffn_down` in an old projector, as `clip_model_loader` does.

    In such a file, the input of `ffn_down` has the tower's width.
    """
    for name, block, suffix in weights.layers("ffn_down"):
        shape = weights[name].shape
        if suffix == "weight" and shape[1] == len(weights[block + "ln1.weight"]) != shape[0]:
            other: dict[str, str] = {}
            for end in ("weight", "bias"):
                up, down = f"{block}ffn_up.{end}", f"{block}ffn_down.{end}"
                other |= {up: down, down: up}
            weights.rename({old: new for old, new in other.items() if old in weights})
