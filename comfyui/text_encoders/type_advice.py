"""What to tell a user whose text encoder files and `type` do not go together."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence

import comfy.sd
import nodes as comfy_nodes

from ...errors import printable
from ...families.clip_types import CLIP_TYPE_ENTRIES, ClipTypeEntry, encoder_names, size_advice
from ...families.node_names import (
    CLIP_LOADER,
    DUAL_CLIP_LOADER,
    QUADRUPLE_CLIP_LOADER,
    TITLES,
    TRIPLE_CLIP_LOADER,
)
from .. import host
from .state_dicts import EncoderStateDict

logger = logging.getLogger("lazygguf")

StateDicts = Sequence[EncoderStateDict]

# With this many files, a loader has no `type` input.
_FIXED_SETS = {
    3: (TRIPLE_CLIP_LOADER, "CLIP-L, CLIP-G and T5-XXL"),
    4: (QUADRUPLE_CLIP_LOADER, "CLIP-L, CLIP-G, T5-XXL and Llama 3.1 8B"),
}

# Any other type is of a model newer than the records, and may well fit the file.
_KNOWN_TYPES = {"stable_diffusion", "stable_cascade", "sdxl"}.union(
    *(entry.types for entry in CLIP_TYPE_ENTRIES)
)


def _stock_types(node: str) -> list[str]:
    """Read the `type` menu of ComfyUI's loader of the same name, be it a V1 or a V3 node."""
    name = node.removesuffix("GGUF")
    # A V3 node lives in comfy_extras. A V1 node's id may have been taken over by another pack.
    loader = vars(comfy_nodes).get(name) or comfy_nodes.NODE_CLASS_MAPPINGS[name]
    inputs = loader.INPUT_TYPES()
    kind, *options = (inputs.get("optional", {}) | inputs["required"])["type"]
    types = options[0]["options"] if kind == "COMBO" else kind
    if isinstance(types, str) or not types or not all(isinstance(each, str) for each in types):
        raise TypeError(f"{name}'s type is no list of names")
    return list(types)


def offered_types(node: str) -> list[str]:
    """Return a loader's `type` list: ComfyUI's own, or else every type that it knows."""
    if types := host.TYPE_MENUS.attempt(_stock_types, node):
        return types
    known = [] if host.TEXT_ENCODERS.fault() else [each.name.lower() for each in comfy.sd.CLIPType]
    return list(dict.fromkeys(["sdxl" if node == DUAL_CLIP_LOADER else "stable_diffusion", *known]))


def _check_menus() -> None:
    for node in (CLIP_LOADER, DUAL_CLIP_LOADER):
        _stock_types(node)


host.TYPE_MENUS.self_check = _check_menus


def as_offered(entry: ClipTypeEntry) -> ClipTypeEntry | None:
    """Return the entry with only the types that this ComfyUI has, or None if it has none."""
    types = tuple(name for name in entry.types if name in offered_types(entry.node))
    return entry._replace(types=types) if types or not entry.types else None


def setting_name(state_dicts: StateDicts, type_name: str) -> str:
    """Name what the user chose for these files: a type, or a loader that has none."""
    if len(state_dicts) in _FIXED_SETS:
        return TITLES[_FIXED_SETS[len(state_dicts)][0]]
    return f"the type {type_name}"


def has_other_types(state_dict: EncoderStateDict, type_name: str) -> bool:
    entries = state_dict.clip_types
    return bool(entries) and all(
        entry.types and type_name not in entry.types + entry.also for entry in entries
    )


def is_known_to_fit(state_dict: EncoderStateDict, type_name: str) -> bool:
    return bool(state_dict.clip_types) and not has_other_types(state_dict, type_name)


def size_remedy(state_dict: EncoderStateDict) -> str:
    known = size_advice(state_dict.family) if state_dict.family else "Use another file."
    return f"{known} If the model is new, update ComfyUI."


def _choice(entry: ClipTypeEntry) -> str:
    loader = "" if entry.node == CLIP_LOADER else f" in {TITLES[entry.node]}"
    return f"{' or '.join(entry.types)}{loader} for {entry.models}"


def remedy(state_dicts: StateDicts, type_name: str) -> str:
    if len(state_dicts) in _FIXED_SETS:
        return f"Choose one each of {_FIXED_SETS[len(state_dicts)][1]}."
    sentences = []
    for each in state_dicts:
        if has_other_types(each, type_name):
            choices = "; ".join(map(_choice, filter(None, map(as_offered, each.clip_types))))
            name = "this file" if len(state_dicts) == 1 else os.path.basename(each.path)
            sentences.append(
                f"For {name}, set type to {choices}." if choices else "Update ComfyUI."
            )
    if entries := [entry for entry in CLIP_TYPE_ENTRIES if type_name in entry.types]:
        sentences.append(
            f"The type {type_name} needs {' or '.join(_encoders(entries, state_dicts))}."
        )
    return " ".join(sentences) or "Give each file to Inspect GGUF, which says what it goes with."


def _encoders(entries: list[ClipTypeEntry], state_dicts: StateDicts) -> list[str]:
    """Name the entries' encoders. For two files, what stands beside the encoder is named too."""
    pairs = [entry.files for entry in entries if entry.beside]
    return pairs if pairs and len(state_dicts) > 1 else encoder_names(entries)


def warn_of_type(state_dicts: StateDicts, type_name: str, generates_text: bool) -> None:
    """Warn if the loader's `type` does not fit the files.

    ComfyUI goes by the weights where it can, so a wrong type loads, and KSampler then fails. It is
    no error, because saved workflows have such types where they make no difference.
    """
    if len(state_dicts) in _FIXED_SETS or type_name not in _KNOWN_TYPES:
        return
    if unfitting := [each.describe() for each in state_dicts if has_other_types(each, type_name)]:
        found = f"the type {type_name} does not fit {' or '.join(unfitting)}"
        aside = " To generate text, any type will do." if generates_text else ""
        message = f"{found}. {remedy(state_dicts, type_name)}{aside}"
        logger.warning("lazygguf: %s", printable(message))
