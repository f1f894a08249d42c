"""What particular models of ComfyUI's need before and after they are built."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import comfy.model_management
import comfy.sd1_clip
import torch
from torch.nn import Parameter

from ..convert import rows
from ..errors import GGUFError
from ..quant.tensor import is_quantized, with_params
from . import gaps
from .layers import GGMLOps
from .load_hooks import LoadRecord
from .memory import is_dynamic
from .state_dicts import EncoderStateDict


def _give_global_layers_values(slot: EncoderStateDict) -> None:
    """Gemma 4 31B's global layers have fewer K heads and use them as V too.

    Where ComfyUI gives every layer the same heads and a V, repeating K is the same computation.
    """
    config = importlib.import_module("comfy.text_encoders.gemma4").Gemma4_31B_Config()
    if config.attention_k_eq_v:
        return
    for key in [
        key for key in slot if key.startswith("model.layers.") and key.endswith("k_proj.weight")
    ]:
        values, size = key.replace("k_proj", "v_proj"), config.global_head_dim
        if values not in slot:
            heads = torch.arange(len(slot[key])).view(-1, size)
            order = heads.repeat_interleave(config.num_key_value_heads // len(heads), dim=0)
            slot[key] = slot[values] = rows.take(slot[key], order.flatten())


def before_build(
    slot: EncoderStateDict, detected: str, type_name: str, options: dict[str, Any]
) -> None:
    if detected == "LLAMA3_8" and "model.embed_tokens.weight" in slot:
        options["vocab_size"] = len(slot["model.embed_tokens.weight"])  # llava-llama3's is larger.
        if (
            type_name == "hunyuan_video" and options["vocab_size"] == 128_256
        ):  # It pads with 128,258.
            found = "the type hunyuan_video needs llava-llama3, and this is a plain Llama 3"
            raise GGUFError(slot.path, found, "Use llava-llama-3-8b, or the type hidream.")
    if detected == "GEMMA_4_31B":
        _give_global_layers_values(slot)


def _prepare_generation(root: Any, slot: EncoderStateDict, patcher: Any) -> None:
    head = slot.get("lm_head.weight")
    if slot.family and head is not None and not hasattr(root.model, "lm_head"):
        layer: Any = GGMLOps.Linear(head.shape[1], len(head), bias=False, dtype=torch.float32)
        layer.load_state_dict({"weight": head}, assign=True)
        gaps.add_output_head(root, layer, is_dynamic(patcher))
    # The host multiplies by the head itself, and keeps it packed only if its type is the input's.
    narrow = comfy.model_management.should_use_bf16(patcher.load_device)
    dtype = torch.bfloat16 if narrow else torch.float32
    # Encoding asks the tables for float32 whatever their type.
    for name in ("lm_head", "embed_tokens", "embed_tokens_per_layer"):
        layer = getattr(root.model, name, None)
        if layer is not None and is_quantized(layer.weight):
            layer.weight = Parameter(with_params(layer.weight, orig_dtype=dtype), False)


def after_build(clip: Any, load: LoadRecord, slot: EncoderStateDict) -> None:
    if hasattr(load.root, "logits") and hasattr(load.root, "model"):
        _prepare_generation(load.root, slot, clip.patcher)
    # With its tower, Gemma 3 4B gets a wrapper that generates but fails to encode. A projector
    # that merely lies in the folder must not cost the user that.
    outer = clip.cond_stage_model
    if slot.family and getattr(outer, "clip_name", "") == "gemma3_4b_vision":
        wrapper, outer.clip_name = outer.gemma3_4b_vision, "gemma3_4b"
        wrapper.process_tokens = functools.partial(
            comfy.sd1_clip.SDClipModel.process_tokens, wrapper
        )


def advice(error: Exception) -> str | None:
    if "MistralConverter" in str(error):
        return (
            "This ComfyUI reads no Mistral tokenizer with transformers 5.15 or later. "
            "Update ComfyUI."
        )
    return None
