"""Qwen3-VL 4B as Z-Image's encoder, which ComfyUI would set up only to generate text.

Z-Image's users give it the text part of that model. It must encode the same whether or not a
projector lies beside it, so it is always built as Z-Image's Qwen3. The tower only serves
TextGenerate.
"""

from __future__ import annotations

import functools
import pkgutil
from typing import Any

import comfy.sd

from ...families.encoders.qwen import QWEN3, QWEN3_VL
from ...families.names import embedding_length
from ...weights.text_encoder import is_placeholder
from .. import host
from .common_fixes import tower_stub
from .fix_registry import BuildRequest, BuiltEncoder, Fixes
from .state_dicts import EncoderStateDict

FIXES = Fixes()

_WIDTH, _MODEL_TYPE = 2560, "qwen3vl_4b"

# Z-Image reads the last layer but one.
_LAYER = -2


def _qwen3vl() -> Any:
    """Import ComfyUI's module for the model, which old releases lack."""
    return pkgutil.resolve_name("comfy.text_encoders.qwen3vl")


def _is_qwen3_vl_4b(state_dict: EncoderStateDict, type_name: str) -> bool:
    encoder = state_dict.encoder
    if type_name != "lumina2" or encoder is None or encoder.family is not QWEN3_VL:
        return False
    return embedding_length(encoder.file) == _WIDTH


def has_qwen3_vls_tower(clip: comfy.sd.CLIP) -> bool:
    """Say whether `clip` is Z-Image's encoder, with a tower to generate with."""
    clip_model = clip.cond_stage_model._modules.get("qwen3_4b")
    return clip_model is not None and "visual" in clip_model.transformer._modules


@FIXES.before_build
def take_qwen3_vl_for_qwen3(request: BuildRequest) -> None:
    """Hide the keys by which ComfyUI knows Qwen3-VL, and have it build the tower all the same."""
    for state_dict in request.state_dicts:
        if not _is_qwen3_vl_4b(state_dict, request.type_name):
            continue
        if state_dict.mmproj and not host.Z_IMAGE_TOWER.is_expected:
            continue  # The checks refuse that, and a projector that was only found is left out.
        if state_dict.mmproj:
            host.Z_IMAGE_TOWER.require()
        for key in [key for key in state_dict if key.startswith("model.visual.")]:
            if not is_placeholder(weight := state_dict.pop(key)):
                state_dict[key.removeprefix("model.")] = weight
        state_dict.take_for(QWEN3)
        if state_dict.mmproj:
            request.model_options["qwen3_4b_class"] = functools.partial(
                _qwen3vl().Qwen3VLClipModel, layer_idx=_LAYER, model_type=_MODEL_TYPE
            )


@FIXES.after_build
def encode_as_qwen3_and_generate_as_qwen3_vl(built: BuiltEncoder) -> None:
    """Give the model Qwen3's RoPE, and TextGenerate the tokenizer that takes images.

    `common_fixes.generate_with_the_files_rope` puts the model's own RoPE back for a generation.
    """
    if not _is_qwen3_vl_4b(built.state_dict, built.request.type_name):
        return
    tokenizer, no_tower = built.clip.tokenizer, tower_stub(built.state_dict, "an image")
    for_encoding = for_generation = tokenizer.tokenize_with_weights
    if has_tower := has_qwen3_vls_tower(built.clip):
        of_qwen3 = pkgutil.resolve_name("comfy.text_encoders.llama:Qwen3_4BConfig")()
        built.root.model.config.rope_theta = of_qwen3.rope_theta
        for_generation = _qwen3vl().tokenizer(_MODEL_TYPE)().tokenize_with_weights

    def tokenize_with_weights(text: str, *args: Any, **options: Any) -> Any:
        if "image" not in options:  # Only TextGenerate gives that, also when it has none.
            return for_encoding(text, *args, **options)
        if options["image"] is not None and not has_tower:
            no_tower()
        (tokens,) = for_generation(text, *args, **options).values()
        return {tokenizer.clip_name: tokens}

    tokenizer.tokenize_with_weights = tokenize_with_weights
