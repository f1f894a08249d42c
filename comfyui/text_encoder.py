"""Has ComfyUI build a text encoder from the files in a loader's slots."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import comfy.sd
import folder_paths
import nodes as comfy_nodes
import torch

from ..errors import GGUFError, brief, naming_lack_of_memory
from ..loader import AUTO
from . import model_fixes as quirks
from . import validate as checks
from .layers import GGMLOps
from .load_hooks import ShapeMismatch, watch_loads
from .loading import dynamic_option, explained, log_load, summary
from .patcher import attach
from .state_dicts import EncoderStateDict, read_state_dicts


def stock_clip_types(loader: str) -> list[str]:
    """The `type` list of one of ComfyUI's own loaders."""
    return getattr(comfy_nodes, loader).INPUT_TYPES()["required"]["type"][0]


def _clip_type(type_name: str, slots: Sequence[EncoderStateDict]) -> Any:
    if type_name.upper() in comfy.sd.CLIPType.__members__:
        return comfy.sd.CLIPType[type_name.upper()]
    if type_name in (*stock_clip_types("CLIPLoader"), *stock_clip_types("DualCLIPLoader")):
        return comfy.sd.CLIPType.STABLE_DIFFUSION  # Such as sdxl, which has no value of its own.
    found = f"this ComfyUI has no type '{brief(type_name)}'"
    raise GGUFError(slots[0].path, found, "Choose one from the node's list, or update ComfyUI.")


def build_clip(
    slots: Sequence[EncoderStateDict],
    type_name: str,
    device: str = "default",
    disable_dynamic: bool = False,
) -> Any:
    clip_type = _clip_type(type_name, slots)
    if type_name == "ltxv":  # It takes the tokenizer from the first file only.
        slots = sorted(slots, key=lambda slot: "spiece_model" not in slot)
    options: dict[str, Any] = {"custom_operations": GGMLOps()}
    options["initial_device"] = comfy.model_management.text_encoder_offload_device()
    if device == "cpu":
        options |= dict.fromkeys(
            ("load_device", "offload_device", "initial_device"), torch.device("cpu")
        )
    if any(slot.encoder for slot in slots):
        options["dtype"] = torch.float32  # The default would round norms to float16.
    for slot in slots:
        checks.before_build(slot, type_name)
        quirks.before_build(slot, checks.detected_model(slot), type_name, options)

    def explain(error: Exception) -> GGUFError:
        if isinstance(error, ShapeMismatch):
            path = next((slot.path for slot in slots if error.load.took_from(slot)), slots[0].path)
            found = f"it does not fit the type {type_name}, or ComfyUI has no model of this size"
            return GGUFError(path, f"{found}: {error}", checks.type_advice(slots))
        found = f"ComfyUI could not build the type {type_name} from {checks.describe(slots)}"
        found += f" ({summary(error)})"
        return GGUFError(slots[0].path, found, quirks.advice(error) or checks.type_advice(slots))

    comfy_loader = comfy.sd.load_text_encoder_state_dicts
    with explained(slots[0].path, explain), watch_loads() as loads:
        clip = comfy_loader(
            state_dicts=[dict(slot) for slot in slots],
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=clip_type,
            model_options=options,
            **dynamic_option(comfy_loader, disable_dynamic),
        )
    checks.after_build(clip, loads, slots, type_name)
    clip.patcher.size = 0  # Measured again, without the towers that were left out.
    with naming_lack_of_memory(slots[0].path):
        attach(clip.patcher)
    for slot in slots:
        if encoder := slot.encoder:
            title = slot.family.name if slot.family else "original names"
            title += (
                f" with {os.path.basename(encoder.projector.path)}" if encoder.projector else ""
            )
            log_load(encoder.file, title, clip.patcher.load_device, torch.float32)
    return clip


def load_clip(
    paths: Sequence[str],
    type_name: str,
    device: str = "default",
    mmproj: str = AUTO,
    disable_dynamic: bool = False,
) -> Any:
    clip = build_clip(read_state_dicts(paths, mmproj), type_name, device, disable_dynamic)
    clip.patcher.cached_patcher_init = (fresh_patcher, (paths, type_name, device, mmproj))
    return clip


def fresh_patcher(*arguments: Any, disable_dynamic: bool = False) -> Any:
    """For the host's deep clones."""
    return load_clip(*arguments, disable_dynamic=disable_dynamic).patcher  # type: ignore[misc]
