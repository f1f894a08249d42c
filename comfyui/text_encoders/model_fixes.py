"""The fixes that one particular text encoder of ComfyUI's needs, grouped by model.

`fix_registry.py` says how fixes work. Z-Image's are in `z_image.py`.
"""

from __future__ import annotations

import functools
import importlib
import logging
import re

import comfy.sd
import comfy.sd1_clip
import torch

from ...dequant import dequantize_tensor
from ...errors import GGUFError, printable
from ...families.encoders.qwen import QWEN3_VL
from ...families.original_names import LTX_PROJECTION
from ...families.vision_steps import CLIP_LIMIT_SUFFIXES
from ...vocab.tokenizer_files import SPIECE_MODEL
from ...weights import rows
from .. import host
from . import captioning, type_advice
from .common_fixes import generates_text
from .fix_registry import BuildRequest, BuiltEncoder, Fixes
from .state_dicts import EncoderStateDict

logger = logging.getLogger("lazygguf")

FIXES = Fixes()


# CLIP and T5.

_CLIP_L_WIDTH = 768


@FIXES.after_build
def clip_l_skip_projection(built: BuiltEncoder) -> None:
    """Skip CLIP-L's text projection where the file lacks it, as many do.

    ComfyUI computes it, but no model reads it.
    """
    key = "text_projection.weight"
    if key in built.missing and built.root.text_projection.in_features == _CLIP_L_WIDTH:
        built.missing.remove(key)
        built.root.text_projection = torch.nn.Identity()


@FIXES.before_build
def wan_refuse_t5(request: BuildRequest) -> None:
    """Refuse a plain T5 for the type wan.

    ComfyUI takes T5-XXL and UMT5-XXL for one model, and only the second will do.
    """
    for state_dict in request.detected_as("T5_XXL"):
        if request.type_name == "wan" and SPIECE_MODEL.key not in state_dict:
            found = "the type wan needs UMT5 with its tokenizer, and this is a T5 without one"
            raise GGUFError(state_dict.path, found, type_advice.remedy([state_dict], "wan"))


@FIXES.before_build
def t5_gemma_require_tokenizer(request: BuildRequest) -> None:
    """Refuse a T5Gemma file that has no tokenizer.

    ComfyUI takes the tokenizer from the file, and T5Gemma has no family to say so.
    """
    for state_dict in request.detected_as("T5_GEMMA"):
        state_dict.require(SPIECE_MODEL)


# Llama and Mistral.

_LLAMA3_VOCAB_SIZE = 128_256


@FIXES.before_build
def llama3_use_vocab_size_of_file(request: BuildRequest) -> None:
    """Build Llama 3 with the file's number of tokens, and refuse a plain one for HunyuanVideo.

    llava-llama3 has more tokens, and HunyuanVideo pads with one of them, 128,258.
    """
    for state_dict in request.detected_as("LLAMA3_8"):
        if (embedding := state_dict.get("model.embed_tokens.weight")) is None:
            continue
        if request.type_name == "hunyuan_video" and len(embedding) == _LLAMA3_VOCAB_SIZE:
            found = "the type hunyuan_video needs llava-llama3, and this is a plain Llama 3"
            raise GGUFError(state_dict.path, found, "Use llava-llama-3-8b, or the type hidream.")
        request.model_options["vocab_size"] = len(embedding)


@FIXES.after_build
def ignore_layers_past_the_cut(built: BuiltEncoder) -> None:
    """Ignore the final norm and the layers that ComfyUI leaves out of a truncated model.

    It builds only the layers that are read of Flux.2's Mistral and MiniMax H3's Qwen3-VL. Such a
    model is known by its having no final norm.
    """
    model = getattr(built.root, "model", None)
    if model is not None and getattr(model, "norm", True) is None:
        built.ignore(r"(model\.)?norm\.")
        built.unexpected = [
            key for key in built.unexpected if not _is_past_layer(key, len(model.layers))
        ]


def _is_past_layer(key: str, layer_count: int) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", key)
    return layer is not None and int(layer[1]) >= layer_count


def mistral_advice(error: Exception) -> str | None:
    """Return the remedy if `error` is that of an older ComfyUI's Mistral tokenizer, or else None.

    That calls a class that transformers has changed. Only the error's text says so.
    """
    if "MistralConverter" not in str(error):
        return None
    return (
        "This ComfyUI reads no Mistral tokenizer with transformers 5.15 or later. Update ComfyUI."
    )


# Qwen.


def only_generates_text(clip: comfy.sd.CLIP) -> bool:
    """Say whether `clip` is Qwen3-VL as ComfyUI builds it under a type that has no use for it."""
    return "Qwen3VLTEModel" in [each.__name__ for each in type(clip.cond_stage_model).__mro__]


@FIXES.after_build
def qwen3_vl_warn_of_type(built: BuiltEncoder) -> None:
    """Warn that Qwen3-VL is set up to generate text, under a type that has no use for it.

    With the same settings, ComfyUI-GGUF gives Z-Image's or Flux.2 Klein's encoder.
    """
    if built.state_dict.family is QWEN3_VL and only_generates_text(built.clip):
        logger.warning(
            "lazygguf: under the type %s, %s is set up to generate text. For Z-Image, choose "
            "lumina2. For Flux.2 Klein, choose flux2.",
            built.request.type_name,
            printable(built.state_dict.path),
        )


@FIXES.after_build
def qwen25_vl_generate_text(built: BuiltEncoder) -> None:
    """Give Qwen2.5-VL what it needs to generate text and to caption an image.

    ComfyUI gives it `generate`, but no stop tokens and no way to see an image.
    """
    if built.state_dict.te_model != "QWEN25_7B" or not generates_text(built.root):
        return
    if not hasattr(built.root.model.config, "stop_tokens") and host.CAPTIONING.is_expected:
        built.root.model.config.stop_tokens = captioning.STOP_TOKENS
        captioning.tokenize_for_generation_too(built.clip.tokenizer, built.state_dict.path)
        captioning.generate_with_image_positions(built.clip.cond_stage_model.qwen25_7b)


# Gemma 3, and LTX-2, which is built on it.


@FIXES.after_build
def gemma3_4b_encode_despite_tower(built: BuiltEncoder) -> None:
    """Let Gemma 3 4B encode when it was loaded with its vision tower.

    ComfyUI then gives it an `SDClipModel` that generates but fails to encode. A projector that
    merely lies in the folder must not cost the user that.
    """
    outer = built.clip.cond_stage_model
    if built.state_dict.family and getattr(outer, "clip_name", "") == "gemma3_4b_vision":
        clip_model, outer.clip_name = outer.gemma3_4b_vision, "gemma3_4b"
        clip_model.process_tokens = functools.partial(
            comfy.sd1_clip.SDClipModel.process_tokens, clip_model
        )


@FIXES.before_build
def ltx_put_tokenizer_first(request: BuildRequest) -> None:
    """Put LTX-2's file with the tokenizer first, because ComfyUI takes it from the first only."""
    if request.type_name == "ltxv":
        request.state_dicts.sort(key=lambda state_dict: SPIECE_MODEL.key not in state_dict)


def is_ltx_projection(state_dict: EncoderStateDict, type_name: str) -> bool:
    """Say whether a file holds LTX-2's text projection.

    That second file fills one bare layer, which leaves no `LoadRecord` to check.
    """
    return type_name == "ltxv" and any(key.startswith(LTX_PROJECTION) for key in state_dict)


# Gemma 4.

_STANDARDIZATION = ("std_bias", "std_scale")


@FIXES.before_build
def gemma4_31b_repeat_k_as_v(request: BuildRequest) -> None:
    """Repeat the K heads of Gemma 4 31B's global layers, and use them as V, if ComfyUI needs that.

    Those layers have fewer K heads, and use them as V too. Where ComfyUI gives every layer the same
    heads and a V, repeating K is the same computation.
    """
    for state_dict in request.detected_as("GEMMA_4_31B"):
        config = importlib.import_module("comfy.text_encoders.gemma4").Gemma4_31B_Config()
        if host.HAS_GEMMA4_K_EQ_V and config.attention_k_eq_v:
            return
        for k_key in list(state_dict):
            v_key = k_key.replace("k_proj", "v_proj")
            is_k = k_key.startswith("model.layers.") and k_key.endswith("k_proj.weight")
            if is_k and v_key not in state_dict:
                heads = torch.arange(len(state_dict[k_key])).view(-1, config.global_head_dim)
                order = heads.repeat_interleave(config.num_key_value_heads // len(heads), dim=0)
                state_dict[k_key] = state_dict[v_key] = rows.take(
                    state_dict[k_key], order.flatten()
                )


@FIXES.after_build
def gemma4_drop_shared_kv(built: BuiltEncoder) -> None:
    """Remove the K and V modules of Gemma 4's last layers, for which files have no weights.

    Those layers reuse the keys and values of earlier ones.
    """
    config = getattr(getattr(built.root, "model", None), "config", None)
    if shared := getattr(config, "num_kv_shared_layers", 0):
        for key in sorted(built.missing):
            layer = re.match(r"(model\.layers\.(\d+)\.self_attn\.(?:k_proj|v_proj|k_norm))\.", key)
            if layer and int(layer[2]) >= built.root.num_layers - shared:
                built.leave_out(layer[1], None)


@FIXES.after_build
def gemma4_allow_no_clip_limits(built: BuiltEncoder) -> None:
    """Accept a Gemma 4 tower without clipping limits, because ComfyUI's default is not to clip."""
    built.missing = {key for key in built.missing if not key.endswith(CLIP_LIMIT_SUFFIXES)}


def _standardize(tower: torch.nn.Module, inputs: object, features: torch.Tensor) -> torch.Tensor:
    """Shift and scale a tower's output, as transformers' `Gemma4VisionModel` does last of all."""
    bias, scale = (getattr(tower, name).to(features.device).float() for name in _STANDARDIZATION)
    return ((features.float() - bias) * scale).to(features.dtype)


@FIXES.after_build
def gemma4_standardize_images(built: BuiltEncoder) -> None:
    """Apply the `std_bias` and `std_scale` of Gemma 4's tower, for which ComfyUI has no place."""
    if not any("vision_model.std_" in key for key in built.unexpected):
        return
    built.ignore(r"(model\.)?vision_model\.std_")
    if (tower := built.root._modules.get("vision_model")) is None:
        return
    for name in _STANDARDIZATION:
        keys = [key for key in built.state_dict if key.endswith(f"vision_model.{name}")]
        if not keys or built.state_dict[keys[0]].shape != (tower.hidden_size,):
            found = f"its vision tower has no {name} of {tower.hidden_size} values"
            raise GGUFError(built.state_dict.path, found)
        setattr(tower, name, dequantize_tensor(built.state_dict[keys[0]], torch.float32).clone())
    tower.register_forward_hook(_standardize)
