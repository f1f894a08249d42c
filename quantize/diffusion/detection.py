"""Refuses a model that ComfyUI would not detect, before any work is spent on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...errors import GGUFError, brief, some
from ...families.diffusion_names import diffusion_prefixes
from ..config_sources import USE_THE_CONVERTER
from ..model import Model
from .diffusers_names import CONVERTED

# Asks the user's own ComfyUI, which may be newer than lazygguf, whether it detects a model.
Detector = Callable[[Model], bool]


def require_detected(model: Model, config: Mapping[str, Any], detector: Detector | None) -> None:
    """Refuse a model whose names ComfyUI does not know. `config` is its folder's, if it has one."""
    if "" in diffusion_prefixes(model.weights) or (detector and detector(model)):
        return
    if classes := config.get("architectures"):
        raise GGUFError(
            model.path, f"quantize does not convert {brief(classes)}", USE_THE_CONVERTER
        )
    if name := config.get("_class_name"):
        found = f"ComfyUI would not detect this {brief(name)}, which is in diffusers' format"
        remedy = "Use the model's single file that was made for ComfyUI."
        raise GGUFError(model.path, found, remedy, f"quantize converts {', '.join(CONVERTED)}")
    found = (
        f"its tensors, such as {some(model.weights, 2)}, are not named like a text encoder's "
        "or a diffusion model's that ComfyUI would detect"
    )
    update = "update ComfyUI" if detector else "give --comfyui a ComfyUI that loads it"
    remedy = f"Use the model's file that was made for ComfyUI. If the model is new, {update}."
    raise GGUFError(model.path, found, remedy)
