"""What a GGUF file is and where it goes, from its header alone."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from ..container import ORIGINAL_SHAPE_KEY, GGUFFile, Strings, TensorInfo, read_gguf
from ..errors import GGUFError, StrPath
from ..families import validate
from ..families.clip_types import ClipTypeEntry, clip_types_of, size_advice, type_names
from ..families.detect import (
    ADVICE,
    DESTINATIONS,
    FileKind,
    IdentifiedFile,
    identify,
    projector_type,
)
from ..families.mmproj import choose_mmproj
from ..families.names import used_tensors
from ..families.schema import Family, Schema


@dataclass
class ReportedClipType:
    models: str
    node: str
    types: list[str]


@dataclass
class ReportedTokenizer:
    kind: str | None
    split_rules: str | None
    tokens: int


@dataclass(kw_only=True)
class Report:
    """What a file is. `inspect --json` prints these fields, and programs read them by name.

    missing_is_checked: whether an empty `missing` means that nothing is.
    memory: about how many bytes its weights take once loaded, with its projector's.
    """

    file: str
    parts: int
    name: str | None
    contents: str
    architecture: str | None
    family: str | None = None
    node: str | None
    folder: str | None
    types: list[str] = field(default_factory=list)
    uses: list[ReportedClipType] = field(default_factory=list)
    tensors: int
    parameters: int
    bytes: int
    bytes_by_type: dict[str, int]
    tokenizer: ReportedTokenizer | None
    projector: str | None = None
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing_is_checked: bool = False
    memory: int | None = None

    def recommend(self, entries: list[ClipTypeEntry]) -> None:
        self.types = type_names(entries)
        self.uses = [
            ReportedClipType(entry.models, entry.node, list(entry.types)) for entry in entries
        ]
        self.node = entries[0].node if entries else self.node


def inspect(path: StrPath) -> Report:
    return describe_file(identify(read_gguf(path)))


def describe_file(identified: IdentifiedFile) -> Report:
    file, place = identified.file, DESTINATIONS.get(identified.kind)
    sizes = bytes_by_type(file)
    report = Report(
        file=os.path.basename(file.path),
        parts=file.get("split.count", 1) or 1,
        name=file.get("general.name", "") or None,
        contents=identified.kind.value,
        architecture=file.architecture or None,
        node=place.node if place else None,
        folder=place.folder if place else None,
        tensors=len(file.tensors),
        parameters=sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        bytes=sum(sizes.values()),
        bytes_by_type=sizes,
        tokenizer=_tokenizer(file),
    )
    if identified.kind == FileKind.PROJECTOR:
        _describe_projector(report, identified)
    elif identified.kind == FileKind.ENCODER:
        if identified.family:
            _describe_family(report, identified, identified.family)
        elif identified.original:
            report.family = f"{identified.original.kind}, with its original names"
            report.memory = report.bytes
        else:
            report.node = report.folder = None
            report.notes.append("Its family is unknown, so lazygguf cannot load it.")
    elif identified.kind in (FileKind.DIFFUSION, FileKind.CONTROLNET):
        report.memory = sum(_loaded_bytes(file, tensor) for tensor in file.tensors.values())
    elif identified.kind == FileKind.VAE:
        report.memory = 2 * report.parameters  # It is dequantized, on a GPU to 16 bits.
    elif place is None:
        report.notes.append(ADVICE[identified.kind])
    return report


def _loaded_bytes(file: GGUFFile, tensor: TensorInfo) -> int:
    """Return the memory that a diffusion model's tensor takes once loaded.

    All but the matrices are dequantized, on a GPU to 16 bits.
    """
    shape = file.metadata.get(ORIGINAL_SHAPE_KEY + tensor.name, tensor.shape)
    return tensor.nbytes if np.size(shape) == 2 else 2 * math.prod(tensor.shape)


def _used_bytes(schema: Schema, file: GGUFFile) -> int:
    return sum(file.tensors[name].nbytes for name in used_tensors(schema, file))


def bytes_by_type(file: GGUFFile) -> dict[str, int]:
    """Add up a file's bytes by quant type, the largest share first."""
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.qtype.name] += tensor.nbytes
    return dict(sizes.most_common())


def _tokenizer(file: GGUFFile) -> ReportedTokenizer | None:
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, Strings):
        return None
    kind = file.get("tokenizer.ggml.model", "") or None
    pre_tokenizer = file.get("tokenizer.ggml.pre", "") or None
    return ReportedTokenizer(kind, pre_tokenizer if kind == "gpt2" else None, len(tokens))


def _describe_projector(report: Report, identified: IdentifiedFile) -> None:
    if identified.projector is None:
        report.notes.append(f"The projector type '{projector_type(identified.file)}' is unknown.")
        return
    report.family = identified.projector.name
    report.missing = validate.missing(identified.projector, identified.file)
    report.missing_is_checked = True
    report.memory = _used_bytes(identified.projector, identified.file)
    report.notes.append("Put it beside its encoder.")


def unknown_size_note(family: Family) -> str:
    found = f"No ComfyUI model that lazygguf knows of uses a {family.name} of this size."
    return f"{found} {size_advice(family)}"


def _describe_family(report: Report, encoder: IdentifiedFile, family: Family) -> None:
    entries = clip_types_of(family, encoder.file)
    report.family = family.name
    report.recommend(entries)
    report.missing = validate.missing(family, encoder.file)
    report.missing_is_checked = True
    report.memory = _used_bytes(family, encoder.file)
    first_misshapen = islice(validate.misshapen(family, encoder.file), 3)
    report.notes = [f"Misshapen: {found}." for found in first_misshapen]
    if not entries:
        report.notes.append(unknown_size_note(family))
    if family.tokenizer and report.tokenizer is None:
        report.missing.append("tokenizer")
    try:
        mmproj = choose_mmproj(encoder)
    except GGUFError as error:
        report.notes.append(f"{error.found[0].upper()}{error.found[1:]}. {error.remedy}")
        return
    if mmproj:
        report.projector = os.path.basename(mmproj.file.path)
        if mmproj.projector.in_comfyui:
            report.memory += _used_bytes(mmproj.projector, mmproj.file)
        else:
            note = f"ComfyUI has no {mmproj.projector.name} tower, so it encodes only text."
            report.notes.append(note)
    elif family.projectors and any(entry.uses_mmproj for entry in entries):
        report.missing.append("projector (mmproj), needed only for images")
