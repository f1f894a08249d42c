"""Has ComfyUI build a text encoder from a CLIP loader's files, as `comfy.sd.load_clip` does."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import comfy.sd
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher

from ...errors import GGUFError, brief, naming_lack_of_memory
from ...families.mmproj import AUTO, warn_of_leaving_out
from ...families.node_names import CLIP_LOADER, DUAL_CLIP_LOADER
from ...quant.backends.selection import suggest_llvmlite
from ...quant.int8.layers import set_matmul
from ...quant.matmuls import EXACT
from .. import host
from ..caching.build_record import record_build
from ..feature import error_summary
from ..layers import GGMLOps
from ..loading.load_hooks import LoadRecord, ShapeMismatch, record_loads
from ..loading.patcher_choice import dynamic_option
from ..loading.reporting import log_load, wrap_errors
from ..patching.patcher import as_packed_patcher
from . import common_fixes, model_fixes, skipping, type_advice, validate, z_image
from .clip import CLIP
from .fix_registry import BuildRequest
from .state_dicts import EncoderStateDict, paths_of, read_encoder, read_state_dicts, titles_of

_FIXES_BEFORE_BUILD = [*common_fixes.FIXES.before, *model_fixes.FIXES.before, *z_image.FIXES.before]
_FIXES_AFTER_BUILD = [*common_fixes.FIXES.after, *model_fixes.FIXES.after, *z_image.FIXES.after]


def _clip_type(type_name: str, path: str) -> comfy.sd.CLIPType:
    if type_name.upper() in comfy.sd.CLIPType.__members__:
        return comfy.sd.CLIPType[type_name.upper()]
    # Some types, such as sdxl, have no member of their own.
    if type_name in (
        *type_advice.offered_types(CLIP_LOADER),
        *type_advice.offered_types(DUAL_CLIP_LOADER),
    ):
        return comfy.sd.CLIPType.STABLE_DIFFUSION
    found = f"this ComfyUI has no type '{brief(type_name)}'"
    raise GGUFError(path, found, "Choose one from the node's list, or update ComfyUI.")


def _model_options(state_dicts: Sequence[EncoderStateDict], device: str) -> dict[str, Any]:
    options: dict[str, Any] = {
        "custom_operations": GGMLOps(),
        "initial_device": comfy.model_management.text_encoder_offload_device(),
    }
    if device == "cpu":
        for key in ("load_device", "offload_device", "initial_device"):
            options[key] = torch.device("cpu")
    # ComfyUI's default would round a GGUF's float32 norms to float16.
    if any(state_dict.encoder for state_dict in state_dicts):
        options["dtype"] = torch.float32
    return options


def _explain(request: BuildRequest, error: Exception) -> GGUFError:
    """Return the error to raise for a failure of ComfyUI's build, with its likeliest remedy."""
    state_dicts, type_name = request.state_dicts, request.type_name
    if isinstance(error, ShapeMismatch):
        source = next(filter(error.load.took_from, state_dicts), state_dicts[0])
        return validate.has_other_shapes(request, source, str(error))
    remedy = model_fixes.mistral_advice(error)
    # ComfyUI reads its tokenizers and configs from files of its own, which may be damaged too.
    if remedy is None and all(type_advice.is_known_to_fit(each, type_name) for each in state_dicts):
        remedy = "The type fits, so update or reinstall ComfyUI."
    if remedy is None:
        if len(state_dicts) == 1:
            return validate.has_other_shapes(request, state_dicts[0], error_summary(error))
        return validate.does_not_fit(request, state_dicts[0].path, error_summary(error))
    found = f"ComfyUI could not build a text encoder from {titles_of(state_dicts)}"
    return GGUFError(state_dicts[0].path, found, remedy, error_summary(error))


def _fix_and_check(request: BuildRequest, clip: comfy.sd.CLIP, loads: list[LoadRecord]) -> None:
    for built in validate.match_loads(request, clip, loads):
        for fix in _FIXES_AFTER_BUILD:
            fix(built)
        validate.check_keys(built)
        validate.warn_of_other_hyperparameters(built)
        if built.state_dict.encoder:  # For `saving/encoders.py`.
            mmproj = built.state_dict.mmproj
            built.root.lazygguf_source = (built.state_dict.path, mmproj and mmproj.file.path)
    validate.check_no_layer_is_empty(request, clip)
    # This makes the patcher measure the model again, without the towers that were left out.
    clip.patcher.size = 0


def _log(state_dict: EncoderStateDict, device: torch.device) -> None:
    if state_dict.encoder:
        title = state_dict.family.name if state_dict.family else "original names"
        if mmproj := state_dict.mmproj:
            title += f" with {os.path.basename(mmproj.file.path)}"
            if not mmproj.projector.in_comfyui:
                title += " (left out, because ComfyUI has no such tower)"
        log_load(state_dict.encoder.file, title, device, torch.float32)
        suggest_llvmlite(device)


def build_clip(
    state_dicts: Sequence[EncoderStateDict],
    type_name: str,
    device: str = "default",
    matmul: str = EXACT,
    disable_dynamic: bool = False,
    is_trial: bool = False,
) -> comfy.sd.CLIP:
    """Build and check a CLIP from the state dicts of a loader's files.

    If the build fails with a projector that was only found in the folder, it is tried without that.
    A trial is not logged as a load, and its type is not the user's choice.
    """
    host.require_loader(host.TEXT_ENCODERS)
    matmul = host.usable_matmul(matmul)
    build = functools.partial(_build_clip, type_name, device, matmul, disable_dynamic, is_trial)
    try:
        return build(state_dicts)
    except GGUFError as error:
        without, left_out = list(state_dicts), []
        for at, each in enumerate(state_dicts):
            if each.encoder and each.mmproj and each.mmproj.is_automatic:
                without[at] = read_encoder(each.path, each.encoder, None)
                left_out.append(each.mmproj.file)
        if not left_out:
            raise
        clip = build(without)
        for file in left_out:
            warn_of_leaving_out(file, error)
        return clip


def _build_clip(
    type_name: str,
    device: str,
    matmul: str,
    disable_dynamic: bool,
    is_trial: bool,
    state_dicts: Sequence[EncoderStateDict],
) -> comfy.sd.CLIP:
    clip_type = _clip_type(type_name, state_dicts[0].path)
    request = BuildRequest(list(state_dicts), type_name, _model_options(state_dicts, device))
    for fix in _FIXES_BEFORE_BUILD:
        fix(request)
    for state_dict in state_dicts:
        validate.check_state_dict(state_dict)
    path = request.state_dicts[0].path
    with wrap_errors(path, lambda error: _explain(request, error)), record_loads() as loads:
        clip = comfy.sd.load_text_encoder_state_dicts(
            state_dicts=[dict(state_dict) for state_dict in request.state_dicts],
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=clip_type,
            model_options=request.model_options,
            **dynamic_option(disable_dynamic),
        )
    _fix_and_check(request, clip, loads)
    with naming_lack_of_memory(path):
        as_packed_patcher(clip.patcher)
    heads = common_fixes.output_heads(clip) if matmul != EXACT else ()
    set_matmul(clip.cond_stage_model, matmul, clip.patcher.load_device, torch.float32, heads)
    if skipping.is_switched_on():
        host.SKIPPING.attempt(skipping.enable_skipping, clip)
    clip.__class__ = CLIP
    clip.cond_stage_model.lazygguf_paths = paths_of(state_dicts)
    record_build(clip, state_dicts, type_name, matmul, request.model_options)
    if not is_trial:
        type_advice.warn_of_type(state_dicts, type_name, common_fixes.can_generate_text(clip))
        for state_dict in request.state_dicts:
            _log(state_dict, clip.patcher.load_device)
    return clip


def load_clip(
    paths: Sequence[str],
    type_name: str,
    device: str = "default",
    mmproj: str = AUTO,
    matmul: str = EXACT,
    disable_dynamic: bool = False,
) -> comfy.sd.CLIP:
    clip = build_clip(read_state_dicts(paths, mmproj), type_name, device, matmul, disable_dynamic)
    arguments = (paths, type_name, device, mmproj, matmul)
    clip.patcher.cached_patcher_init = (load_clip_patcher, arguments)
    return clip


def load_clip_patcher(
    paths: Sequence[str],
    type_name: str,
    device: str = "default",
    mmproj: str = AUTO,
    matmul: str = EXACT,
    disable_dynamic: bool = False,
) -> ModelPatcher:
    """Load the files again and return the patcher, for ComfyUI to make a deep clone.

    This mirrors `comfy.sd.load_clip_model_patcher`.
    """
    return load_clip(paths, type_name, device, mmproj, matmul, disable_dynamic).patcher
