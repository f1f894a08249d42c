"""What a text encoder was built from, and how its modules were set at that time."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import comfy.model_management
import comfy.sd
from torch.nn import Module

from ...errors import brief
from ...storage.fingerprints import stamps
from ..text_encoders.state_dicts import EncoderFiles, EncoderStateDict

# ComfyUI sets these as it moves a model, and anew for each encode.
_TRANSIENT = {"device", "execution_device", "layer", "layer_idx", "return_projected_pooled"}
_TRANSIENT |= {"image_spans"}  # Qwen-Image 2.1's.
_TRANSIENT_PREFIXES = ("_", "model_", "lowvram_", "current_", "comfy_", "dynamic_", "lazygguf_")


class NotCacheable(Exception):
    """Raised when a result cannot be cached. Its text completes "not cached, because ..."."""


def is_plain(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def settings_of(model: Module) -> dict[str, Any]:
    """Return the plain attributes of a model's modules, such as `enable_attention_masks`, by path.

    The innermost modules are left out, because they hold only weights.
    """
    settings = {}
    for path, module in model.named_modules():
        if not module._modules or hasattr(module, "weight_function"):
            continue
        for name, value in vars(module).items():
            if name not in _TRANSIENT and not name.startswith(_TRANSIENT_PREFIXES):
                setting = vars(value) if is_dataclass(value) else value  # A model's config.
                if is_plain(setting):
                    settings[f"{path}.{name}".lstrip(".")] = setting
    return settings


def classes_of(model: Module) -> dict[str, type]:
    return {path: type(module) for path, module in model.named_modules()}


@dataclass(frozen=True)
class BuildRecord:
    """A text encoder's files, type, matmul, dtype, module classes and settings, as it was built.

    files: those of each state dict, or None for one that another pack has had a hand in.
    """

    files: list[EncoderFiles | None]
    type_name: str
    matmul: str
    dtype: str
    classes: dict[str, type]
    settings: dict[str, Any]

    def known_files(self) -> list[EncoderFiles]:
        known = [files for files in self.files if files]
        if len(known) < len(self.files):
            raise NotCacheable("another pack has given the text encoder weights of its own")
        return known

    def require_unchanged_files(self) -> None:
        for files in self.known_files():
            if stamps([*files.encoder, *files.projector]) != files.stamps:
                name = brief(os.path.basename(files.encoder[0]))
                raise NotCacheable(f"{name} or its projector has changed since it was loaded")


def record_build(
    clip: comfy.sd.CLIP,
    state_dicts: Sequence[EncoderStateDict],
    type_name: str,
    matmul: str,
    model_options: dict[str, Any],
) -> None:
    """Leave a `BuildRecord` on the model of a freshly built CLIP."""
    model, files = clip.cond_stage_model, [each.files for each in state_dicts]
    dtype = model_options.get("dtype") or comfy.model_management.text_encoder_dtype()
    settings = copy.deepcopy(settings_of(model))
    model.lazygguf_build_record = BuildRecord(
        files, type_name, matmul, str(dtype), classes_of(model), settings
    )


def forget_build(clip: comfy.sd.CLIP) -> None:
    vars(clip.cond_stage_model).pop("lazygguf_build_record", None)


def build_record_of(clip: comfy.sd.CLIP) -> BuildRecord:
    if record := getattr(clip.cond_stage_model, "lazygguf_build_record", None):
        return record
    raise NotCacheable("another pack has given the text encoder weights of its own")
