"""Checks that ComfyUI builds the text encoder that the files hold, and all of it from them."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import comfy.sd

from ..errors import GGUFError, printable, some
from ..families import names
from ..families.clip_types import type_names, uses_of
from ..families.detect import FileKind, contents_by_names, misplaced
from ..families.original import LTX_PROJECTION
from . import gaps
from . import model_fixes as quirks
from .layers import LazyLayer
from .load_hooks import LoadRecord
from .state_dicts import EncoderStateDict

logger = logging.getLogger("lazygguf")

# The tokenizer that ComfyUI takes from the file, by how the name of the detected model begins.
_PAYLOADS = {
    "spiece_model": ("GEMMA_2", "GEMMA_3", "T5_GEMMA"),
    "tokenizer_json": ("GEMMA_4", "GPT_OSS"),
    "tekken_model": ("MISTRAL3", "MINISTRAL"),
}

# A key of the file's, and the field of ComfyUI's config that should agree with it.
_SETTINGS = {"rope.freq_base": "rope_theta", "attention.head_count": "num_attention_heads"}

_SIZES = "Use a size that docs/models.md lists, or update ComfyUI."


def detected_model(slot: EncoderStateDict) -> str:
    model = comfy.sd.detect_te_model(slot)
    return model.name if model else ""


def _types_of(slot: EncoderStateDict) -> list[str]:
    uses = uses_of(slot.family, slot.encoder.file) if slot.encoder and slot.family else []
    return type_names(uses)


def describe(slots: Sequence[EncoderStateDict]) -> str:
    return " + ".join(slot.describe() for slot in slots)


def type_advice(slots: Sequence[EncoderStateDict]) -> str:
    hints = [
        f"{os.path.basename(s.path)} goes with the type {', '.join(_types_of(s))}. "
        for s in slots
        if _types_of(s)
    ]
    return "".join(hints) + "docs/models.md lists the files that each type needs."


def before_build(slot: EncoderStateDict, type_name: str) -> None:
    detected, family = detected_model(slot), slot.family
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
    contents = FileKind.ENCODER if detected else contents_by_names(slot)
    if contents not in (FileKind.ENCODER, FileKind.UNKNOWN):
        raise misplaced(slot.path, contents, FileKind.ENCODER)
    if type_name == "wan" and detected == "T5_XXL" and "spiece_model" not in slot:
        found = "the type wan needs UMT5 with its tokenizer, and this is a T5 without one"
        raise GGUFError(slot.path, found, type_advice([slot]))
    for key, models in _PAYLOADS.items():
        if detected.startswith(models) and key not in slot:
            found = f"the file holds no tokenizer, and ComfyUI needs its {key}"
            raise GGUFError(slot.path, found, "Use a file that includes the tokenizer.")


def _check_load(load: LoadRecord, slot: EncoderStateDict) -> None:
    model = type(load.root).__name__
    extra = [key for key in load.unexpected if not gaps.is_ignorable_key(load.root, key)]
    if extra and slot.family:
        found = f"ComfyUI has no model of this size: its {model} has no place for {some(extra)}"
        raise GGUFError(slot.path, found, _SIZES)
    if missing := gaps.close(load, slot):
        found = f"the file is missing the weights {some(missing)}, which ComfyUI's {model} needs"
        raise GGUFError(
            slot.path, found, "Check the file and the loader's type. " + type_advice([slot])
        )


def _warn_of_differences(
    load: LoadRecord, slot: EncoderStateDict, type_name: str, single: bool
) -> None:
    """Where the shapes agree, ComfyUI runs a file as the model that it knows."""
    if slot.encoder is None or slot.family is None:
        return
    config = getattr(getattr(load.root, "model", load.root), "config", None)
    for key, field in _SETTINGS.items():
        ours: Any = slot.encoder.file.metadata.get(f"{slot.encoder.file.architecture}.{key}")
        theirs: Any = getattr(config, field, None)
        if {type(ours), type(theirs)} <= {int, float} and not math.isclose(
            ours, theirs, rel_tol=1e-6
        ):
            path = printable(slot.path)
            logger.warning(
                "lazygguf: %s has %s %s, but ComfyUI runs it with %s.", path, field, ours, theirs
            )
    # For T5-XXL alone the type picks the padding and the mask, and an unfitting one means Mochi's.
    types = _types_of(slot)
    if single and detected_model(slot) == "T5_XXL" and types and type_name not in types:
        advice = printable(type_advice([slot]))
        logger.warning("lazygguf: the type %s does not fit. %s", type_name, advice)


def after_build(
    clip: Any, loads: list[LoadRecord], slots: Sequence[EncoderStateDict], type_name: str
) -> None:
    unfit = f"the type {type_name} does not fit {describe(slots)}"
    filled = set()
    for slot in slots:
        used = [load for load in loads if load.took_from(slot) and len(load.unexpected) < len(slot)]
        # LTX's projection is one bare layer, which the check for empty layers below covers.
        projects = type_name == "ltxv" and any(key.startswith(LTX_PROJECTION) for key in slot)
        if not used and not projects:
            raise GGUFError(
                slot.path, f"{unfit}: ComfyUI uses none of this file's weights", type_advice(slots)
            )
        for load in used:
            if load.root in filled:
                raise GGUFError(
                    slot.path, f"{unfit}: two files fill the same encoder", type_advice(slots)
                )
            filled.add(load.root)
            quirks.after_build(clip, load, slot)
            _check_load(load, slot)
            _warn_of_differences(load, slot, type_name, len(slots) == 1)
    layers = clip.cond_stage_model.named_modules()
    empty = [path for path, m in layers if isinstance(m, LazyLayer) and m.weight is None]
    if empty:
        parts = some(dict.fromkeys(path.partition(".")[0] for path in empty))
        raise GGUFError(
            slots[0].path, f"{unfit}: the weights of {parts} are missing", type_advice(slots)
        )
