"""What a GGUF file is and where it goes, from its header alone."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from ..container import GGUFFile, Strings, read_gguf
from ..errors import GGUFError, StrPath, brief, printable, some
from . import validate
from .clip_types import type_names, uses_of
from .detect import PLACES, FileKind, IdentifiedFile, identify, projector_type
from .mmproj import choose_mmproj
from .schema import Family


@dataclass
class ReportedUse:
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
    """`inspect --json` prints these fields, and users' programs read them by name."""

    file: str
    parts: int
    name: str | None
    contents: str
    architecture: str | None
    family: str | None = None
    node: str | None
    folder: str | None
    types: list[str] = field(default_factory=list)
    uses: list[ReportedUse] = field(default_factory=list)
    tensors: int
    parameters: int
    bytes: int
    bytes_by_type: dict[str, int]
    tokenizer: ReportedTokenizer | None
    projector: str | None = None
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def inspect(path: StrPath) -> Report:
    identified = identify(read_gguf(path))
    file, place = identified.file, PLACES.get(identified.kind)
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
        else:
            report.node = report.folder = None
            report.notes.append("Its family is unknown, so lazygguf cannot load it.")
    return report


def bytes_by_type(file: GGUFFile) -> dict[str, int]:
    """The largest share comes first."""
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.qtype.name] += tensor.nbytes
    return dict(sizes.most_common())


def _tokenizer(file: GGUFFile) -> ReportedTokenizer | None:
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, Strings):
        return None
    kind = file.get("tokenizer.ggml.model", "") or None
    split_rules = file.get("tokenizer.ggml.pre", "") or None
    return ReportedTokenizer(kind, split_rules if kind == "gpt2" else None, len(tokens))


def _describe_projector(report: Report, identified: IdentifiedFile) -> None:
    if identified.projector is None:
        report.notes.append(f"The projector type '{projector_type(identified.file)}' is unknown.")
        return
    report.family = identified.projector.name
    report.missing = validate.missing(identified.projector, identified.file)
    report.notes.append("Put it beside its encoder.")


def _describe_family(report: Report, encoder: IdentifiedFile, family: Family) -> None:
    uses = uses_of(family, encoder.file)
    report.family = family.name
    report.types = type_names(uses)
    report.uses = [ReportedUse(use.models, use.node, list(use.types)) for use in uses]
    report.missing = validate.missing(family, encoder.file)
    first_misshapen = islice(validate.misshapen(family, encoder.file), 3)
    report.notes = [f"Misshapen: {found}." for found in first_misshapen]
    if uses:
        report.node = uses[0].node
    else:
        note = f"No ComfyUI model that lazygguf knows of uses a {family.name} of this size."
        report.notes.append(note)
    if family.tokenizer and report.tokenizer is None:
        report.missing.append("tokenizer")
    try:
        mmproj = choose_mmproj(encoder)
    except GGUFError as error:
        report.notes.append(f"{error.found[0].upper()}{error.found[1:]}. {error.remedy}")
        return
    if mmproj:
        report.projector = os.path.basename(mmproj.file.path)
        if not mmproj.projector.in_comfyui:
            note = f"ComfyUI has no {mmproj.projector.name} tower, so it encodes only text."
            report.notes.append(note)
    elif family.projectors and any(use.uses_mmproj for use in uses):
        report.missing.append("projector (mmproj), needed only for images")


def _in_thousands(count: int, units: tuple[str, ...]) -> str:
    power = min((len(str(count)) - 1) // 3, len(units) - 1)
    decimals = 2 if power else 0
    return f"{count / 1000**power:.{decimals}f} {units[power]}".strip()


def size_text(count: int) -> str:
    return _in_thousands(count, ("B", "kB", "MB", "GB"))


def _use_text(use: ReportedUse, usual_node: str | None) -> str:
    text = f"{', '.join(use.types) or 'any'} for {use.models}"
    return text if use.node == usual_node else f"{text} ({use.node})"


def _tokenizer_text(tokenizer: ReportedTokenizer | None) -> str:
    if tokenizer is None:
        return "none"
    rules = f" ({tokenizer.split_rules})" if tokenizer.split_rules else ""
    return f"{brief(tokenizer.kind)}{brief(rules)}, {tokenizer.tokens:,} tokens"


def as_text(report: Report) -> str:
    parameters = _in_thousands(report.parameters, ("", "thousand", "million", "billion"))
    shares = [f"{size_text(size)} as {qtype}" for qtype, size in report.bytes_by_type.items()]
    values: dict[str, str | list[str] | None] = {
        "File": f"{report.file} ({report.parts} parts)" if report.parts > 1 else report.file,
        "Name": report.name and brief(report.name),
        "Holds": f"{report.contents}, {report.family}" if report.family else report.contents,
        "Architecture": brief(report.architecture or "not tagged"),
        "Folder": report.folder,
        "Node": report.node,
        "Type": [_use_text(use, report.node) for use in report.uses],
        "Parameters": f"{parameters} in {report.tensors} tensors",
        "Size": [size_text(report.bytes), *shares],
        "Tokenizer": _tokenizer_text(report.tokenizer),
        "Projector": report.projector,
        "Missing": some(report.missing, 6) or "nothing",
        "Note": report.notes,
    }
    rows = []
    for label, value in values.items():
        lines = [value] if isinstance(value, str) else value or []
        for number, line in enumerate(lines):
            heading = "" if number else f"{label}:"
            rows.append(f"{heading:<14}{printable(line)}")
    return "\n".join(rows)


def tokens_as_text(ids: list[int], pieces: list[str]) -> str:
    heading = "1 token" if len(ids) == 1 else f"{len(ids)} tokens"
    rows = (f"{token:>7}  '{printable(piece)}'" for token, piece in zip(ids, pieces, strict=True))
    return "\n".join([heading, *rows])
