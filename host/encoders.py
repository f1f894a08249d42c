"""Has ComfyUI build a text encoder, and checks that it built the one that the files hold."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import comfy.sd
import folder_paths
import nodes as host_nodes
import torch

from ..contents import Contents, contents_by_names, misplaced
from ..errors import GGUFError, brief, printable, some
from ..families import names
from ..families.original import LTX_PROJECTION
from ..families.uses import uses_of
from ..loader import AUTO
from . import gaps, quirks
from .audit import Load, Misfit, watch_loads
from .layers import GGMLOps, LazyLayer
from .loading import dynamic_option, explained, log_load, summary
from .patches import attach
from .slots import Slot, read_slots

logger = logging.getLogger("lazygguf")

# The tokenizer that ComfyUI takes from the file, by how the name of the detected model begins.
_PAYLOADS = {
    "spiece_model": ("GEMMA_2", "GEMMA_3", "T5_GEMMA"),
    "tokenizer_json": ("GEMMA_4", "GPT_OSS"),
    "tekken_model": ("MISTRAL3", "MINISTRAL"),
}

_SIZES = "Use a size that docs/models.md lists, or update ComfyUI."


def host_types(loader: str) -> list[str]:
    """The `type` list of one of ComfyUI's own loaders."""
    return getattr(host_nodes, loader).INPUT_TYPES()["required"]["type"][0]


def _detected(slot: Slot) -> str:
    model = comfy.sd.detect_te_model(slot)
    return model.name if model else ""


def _types_of(slot: Slot) -> list[str]:
    uses = uses_of(slot.family, slot.encoder.file) if slot.encoder and slot.family else []
    return list(dict.fromkeys(name for use in uses for name in use.types))


def _together(slots: Sequence[Slot]) -> str:
    return " + ".join(slot.describe() for slot in slots)


def _remedy(slots: Sequence[Slot]) -> str:
    hints = [
        f"{os.path.basename(s.path)} goes with the type {', '.join(_types_of(s))}. "
        for s in slots
        if _types_of(s)
    ]
    return "".join(hints) + "docs/models.md lists the files that each type needs."


def _check_before(slot: Slot, type_name: str) -> None:
    detected, family = _detected(slot), slot.family
    if family and slot.encoder and not detected.startswith(family.host):
        known = any(model.name.startswith(family.host) for model in comfy.sd.TEModel)
        if family.host and not known:
            raise GGUFError(
                slot.path, f"this ComfyUI is too old for {family.name}", "Update ComfyUI."
            )
        wide = names.width(slot.encoder.file)
        found = f"this ComfyUI has no {family.name} model of this size ({wide} wide)"
        raise GGUFError(
            slot.path, found + (f", and would take it for {detected}" if detected else ""), _SIZES
        )
    if not detected and (contents := contents_by_names(slot)) not in (
        Contents.ENCODER,
        Contents.UNKNOWN,
    ):
        raise misplaced(slot.path, contents, Contents.ENCODER)
    if type_name == "wan" and detected == "T5_XXL" and "spiece_model" not in slot:
        found = "the type wan needs UMT5 with its tokenizer, and this is a T5 without one"
        raise GGUFError(slot.path, found, _remedy([slot]))
    for key, models in _PAYLOADS.items():
        if detected.startswith(models) and key not in slot:
            found = f"the file holds no tokenizer, and ComfyUI needs its {key}"
            raise GGUFError(slot.path, found, "Use a file that includes the tokenizer.")


def _check_load(load: Load, slot: Slot) -> None:
    model = type(load.root).__name__
    if extra := [
        key for key in load.unexpected if slot.family and not gaps.is_spare(load.root, key)
    ]:
        found = f"ComfyUI has no model of this size: its {model} has no place for {some(extra)}"
        raise GGUFError(slot.path, found, _SIZES)
    if missing := gaps.close(load, slot):
        found = f"the file is missing the weights {some(missing)}, which ComfyUI's {model} needs"
        raise GGUFError(
            slot.path, found, "Check the file and the loader's type. " + _remedy([slot])
        )


def _warn_of_differences(load: Load, slot: Slot, type_name: str, single: bool) -> None:
    """Where the shapes agree, ComfyUI runs a file as the model that it knows."""
    if slot.encoder is None or slot.family is None:
        return
    config, file = (
        getattr(getattr(load.root, "model", load.root), "config", None),
        slot.encoder.file,
    )
    for key, field in (
        ("{arch}.rope.freq_base", "rope_theta"),
        ("{arch}.attention.head_count", "num_attention_heads"),
    ):
        ours, theirs = (
            file.metadata.get(key.format(arch=file.architecture)),
            getattr(config, field, None),
        )
        if (
            isinstance(ours, int | float)
            and isinstance(theirs, int | float)
            and not math.isclose(ours, theirs, rel_tol=1e-6)
        ):
            logger.warning(
                printable(
                    f"lazygguf: {slot.path} has {field} {ours}, but ComfyUI runs it with {theirs}."
                )
            )
    # For T5-XXL alone the type picks the padding and the mask, and an unfitting one means Mochi's.
    if (
        single
        and _detected(slot) == "T5_XXL"
        and _types_of(slot)
        and type_name not in _types_of(slot)
    ):
        logger.warning(printable(f"lazygguf: the type {type_name} does not fit. {_remedy([slot])}"))


def _check_after(clip: Any, loads: list[Load], slots: Sequence[Slot], type_name: str) -> None:
    unfit = f"the type {type_name} does not fit {_together(slots)}"
    filled = set()
    for slot in slots:
        used = [load for load in loads if load.took_from(slot) and len(load.unexpected) < len(slot)]
        # LTX's projection is one bare layer, which the check for empty layers below covers.
        if not used and not (
            type_name == "ltxv" and any(key.startswith(LTX_PROJECTION) for key in slot)
        ):
            raise GGUFError(
                slot.path, f"{unfit}: ComfyUI uses none of this file's weights", _remedy(slots)
            )
        for load in used:
            if load.root in filled:
                raise GGUFError(
                    slot.path, f"{unfit}: two files fill the same encoder", _remedy(slots)
                )
            filled.add(load.root)
            quirks.after_build(clip, load, slot)
            _check_load(load, slot)
            _warn_of_differences(load, slot, type_name, len(slots) == 1)
    layers = clip.cond_stage_model.named_modules()
    if empty := [
        path for path, layer in layers if isinstance(layer, LazyLayer) and layer.weight is None
    ]:
        parts = some(dict.fromkeys(path.partition(".")[0] for path in empty))
        raise GGUFError(
            slots[0].path, f"{unfit}: the weights of {parts} are missing", _remedy(slots)
        )


def _clip_type(type_name: str, slots: Sequence[Slot]) -> Any:
    if type_name.upper() in comfy.sd.CLIPType.__members__:
        return comfy.sd.CLIPType[type_name.upper()]
    if type_name in (*host_types("CLIPLoader"), *host_types("DualCLIPLoader")):
        return comfy.sd.CLIPType.STABLE_DIFFUSION  # Such as sdxl, which has no value of its own.
    found = f"this ComfyUI has no type '{brief(type_name)}'"
    raise GGUFError(slots[0].path, found, "Choose one from the node's list, or update ComfyUI.")


def build_clip(
    slots: Sequence[Slot], type_name: str, device: str = "default", disable_dynamic: bool = False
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
        _check_before(slot, type_name)
        quirks.before_build(slot, _detected(slot), type_name, options)

    def explain(error: Exception) -> GGUFError:
        if isinstance(error, Misfit):
            path = next((slot.path for slot in slots if error.load.took_from(slot)), slots[0].path)
            found = f"it does not fit the type {type_name}, or ComfyUI has no model of this size"
            return GGUFError(path, f"{found}: {error}", _remedy(slots))
        found = f"ComfyUI could not build the type {type_name} from {_together(slots)}"
        found += f" ({summary(error)})"
        return GGUFError(slots[0].path, found, quirks.advice(error) or _remedy(slots))

    host_loader = comfy.sd.load_text_encoder_state_dicts
    with explained(explain), watch_loads() as loads:
        clip = host_loader(
            state_dicts=[dict(slot) for slot in slots],
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=clip_type,
            model_options=options,
            **dynamic_option(host_loader, disable_dynamic),
        )
    _check_after(clip, loads, slots, type_name)
    clip.patcher.size = 0  # Measured again, without the towers that were left out.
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
    clip = build_clip(read_slots(paths, mmproj), type_name, device, disable_dynamic)
    clip.patcher.cached_patcher_init = (fresh_patcher, (paths, type_name, device, mmproj))
    return clip


def fresh_patcher(*arguments: Any, disable_dynamic: bool = False) -> Any:
    """For the host's deep clones."""
    return load_clip(*arguments, disable_dynamic=disable_dynamic).patcher  # type: ignore[misc]
