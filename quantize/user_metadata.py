"""Sets the keys that the user gives with `--metadata KEY=VALUE`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..container import Strings
from ..errors import GGUFError, brief
from ..families.detect import FileKind
from .model import Model
from .source_card import HUB, base_model_keys

_KEY = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
# These say how the file's bytes are laid out, and how they were made.
_FROM_THE_FILE = re.compile(
    r"general\.(alignment|file_type|quantization_version|type|base_model\.count)$"
    r"|(split|comfy\.gguf|quantize)\."
)
_LISTS = ("general.tags", "general.languages")
_BASE_MODEL, _NUMBERED_BASE_MODEL = (
    "general.base_model",
    re.compile(r"general\.base_model\.(\d{1,3})\."),
)
# As in `--override-kv` of llama-quantize.
_KINDS = {"int": int, "float": float, "bool": bool, "str": str}


def _refusal(key: str, found: str, remedy: str) -> GGUFError:
    return GGUFError("--metadata", f"{brief(key)} {found}", remedy)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _value(key: str, text: str, old: object) -> Any:
    """Return a value of the kind that the text names, or else of the kind that the key has."""
    if key in _LISTS:
        return Strings.of([item.encode() for item in _items(text)])
    if type(old) not in _KINDS.values():
        raise _refusal(key, "holds an array, which cannot be set", "Leave it out.")
    named, colon, rest = text.partition(":")
    kind, text = (_KINDS[named], rest) if colon and named in _KINDS else (type(old), text)
    try:
        value = {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        value = None
    if value is None or (kind in (int, float) and not abs(value) < 1 << 63):
        example = {int: "512", float: "0.5", bool: "true"}[kind]
        raise _refusal(key, f"cannot be '{brief(text)}'", f"Give a value such as {example}.")
    return value


def _with_key(metadata: Mapping[str, Any], key: str, text: str) -> dict[str, Any]:
    if key == _BASE_MODEL:
        others = {k: value for k, value in metadata.items() if not k.startswith(f"{key}.")}
        return others | base_model_keys([item.removeprefix(HUB) for item in _items(text)])
    if not text:
        return {other: value for other, value in metadata.items() if other != key}
    return {**metadata, key: _value(key, text, metadata.get(key, ""))}


def with_user_metadata(model: Model, settings: Sequence[str]) -> Model:
    """Apply each `KEY=VALUE`. An empty value removes the key."""
    metadata = model.metadata
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not _KEY.fullmatch(key) or len(key) > 255:
            raise _refusal(setting, "is not KEY=VALUE", "Write it like general.license=mit.")
        is_told_by_names = model.kind in (FileKind.DIFFUSION, FileKind.VAE, FileKind.CONTROLNET)
        is_fixed = key == "general.architecture" and not (is_told_by_names and text)
        if is_fixed or _FROM_THE_FILE.match(key):
            raise _refusal(key, "follows from the file itself", "Leave it out.")
        metadata = _with_key(metadata, key, text)
    if numbers := [int(match[1]) for match in map(_NUMBERED_BASE_MODEL.match, metadata) if match]:
        metadata = metadata | {f"{_BASE_MODEL}.count": 1 + max(numbers)}
    return replace(model, metadata=metadata)
