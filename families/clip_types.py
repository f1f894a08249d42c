"""Finds which models use an encoder, and under which loader `type`, in the families' records."""

from __future__ import annotations

from collections.abc import Iterable

from ..container import GGUFFile
from . import FAMILIES
from .clip_type_entry import ClipTypeEntry
from .names import embedding_length
from .schema import Family

CLIP_TYPE_ENTRIES = tuple(entry for family in FAMILIES for entry in family.clip_types)


def clip_types_of(family: Family, file: GGUFFile) -> list[ClipTypeEntry]:
    """Return the family's entries for the size that the file has."""
    width = embedding_length(file)
    return [entry for entry in family.clip_types if width in entry.widths]


def encoder_names(entries: Iterable[ClipTypeEntry]) -> list[str]:
    return list(dict.fromkeys(entry.encoder for entry in entries))


def type_names(entries: Iterable[ClipTypeEntry]) -> list[str]:
    return list(dict.fromkeys(name for entry in entries for name in entry.types))


def size_advice(family: Family) -> str:
    """Return a sentence that names the sizes of the family that ComfyUI's models use."""
    entries = family.clip_types
    # An entry of several sizes names them all.
    sizes = " or ".join(
        encoder_names([each for each in entries if len(each.widths) > 1] or entries)
    )
    return f"Use {sizes}." if sizes else "Use the text encoder that your model's page names."
