"""What a GGUF file is and where it goes, from its header alone. Does not import torch."""

from __future__ import annotations

import math
import os
from collections import Counter
from typing import Any

from ..container import GGUFFile, Strings, read_gguf
from ..errors import GGUFError, StrPath, brief, printable, some
from . import Family, find_family, find_projector, names, original, projector_type
from . import mmproj as pairing
from .clip_types import type_names, uses_of
from .detect import PLACES, FileKind, contents_of


def bytes_by_type(file: GGUFFile) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.qtype.name] += tensor.nbytes
    return dict(sizes.most_common())


def _scaled(count: int, units: tuple[str, ...]) -> str:
    power = min((len(str(count)) - 1) // 3, len(units) - 1)
    return f"{count / 1000**power:.{2 if power else 0}f} {units[power]}".strip()


def size_text(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB"))


def _tokenizer(file: GGUFFile) -> dict[str, Any] | None:
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, Strings):
        return None
    kind, rules = (file.get(f"tokenizer.ggml.{key}", "") or None for key in ("model", "pre"))
    return {"kind": kind, "split_rules": rules if kind == "gpt2" else None, "tokens": len(tokens)}


def _about_encoder(family: Family, file: GGUFFile) -> dict[str, Any]:
    uses, missing = uses_of(family, file), names.missing(family, file)
    notes = [f"Misshapen: {found}." for found in names.misshapen(family, file)][:3]
    if not uses:
        notes.append(f"No ComfyUI model that lazygguf knows of uses a {family.name} of this size.")
    if family.payload and _tokenizer(file) is None:
        missing.append("tokenizer")
    projector = None
    try:
        projector = pairing.choose_projector(file, pairing.fitting_projectors(family, file))
        if family.projectors and projector is None and any(use.sees for use in uses):
            missing.append("projector (mmproj), needed only for images")
    except GGUFError as error:
        notes.append(f"{error.found[0].upper()}{error.found[1:]}. {error.remedy}")
    return {
        "family": family.name,
        "node": uses[0].node if uses else PLACES[FileKind.ENCODER][0],
        "types": type_names(uses),
        "uses": [
            {"models": use.models, "node": use.node, "types": list(use.types)} for use in uses
        ],
        "projector": os.path.basename(projector.path) if projector else None,
        "missing": missing,
        "notes": notes,
    }


def inspect(path: StrPath) -> dict[str, Any]:
    file = read_gguf(path)
    contents, sizes = contents_of(file), bytes_by_type(file)
    node, folder = PLACES.get(contents, (None, None))
    report: dict[str, Any] = {
        "file": os.path.basename(file.path),
        "parts": file.get("split.count", 1) or 1,
        "name": file.get("general.name", "") or None,
        "contents": contents.value,
        "architecture": file.architecture or None,
        "family": None,
        "node": node,
        "folder": folder,
        "types": [],
        "uses": [],
        "tensors": len(file.tensors),
        "parameters": sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        "bytes": sum(sizes.values()),
        "bytes_by_type": sizes,
        "tokenizer": _tokenizer(file),
        "projector": None,
        "missing": [],
        "notes": [],
    }
    if contents == FileKind.PROJECTOR:
        tower = find_projector(file)
        report["family"] = tower.name if tower else None
        report["missing"] = names.missing(tower, file) if tower else []
        report["notes"] = [
            "Put it beside its encoder."
            if tower
            else f"The projector type '{projector_type(file)}' is unknown."
        ]
    elif contents == FileKind.ENCODER and (family := find_family(file)):
        report |= _about_encoder(family, file)
    elif contents == FileKind.ENCODER and (found := original.find_encoder(file.tensors)):
        report["family"] = f"{found[0]}, with its original names"
    elif contents == FileKind.ENCODER:
        report |= {
            "node": None,
            "folder": None,
            "notes": ["Its family is unknown, so lazygguf cannot load it."],
        }
    return report


def as_text(report: dict[str, Any]) -> str:
    tokenizer = report["tokenizer"] or {}
    rules = f" ({tokenizer['split_rules']})" if tokenizer.get("split_rules") else ""
    parameters = _scaled(report["parameters"], ("", "thousand", "million", "billion"))
    lines = {
        "File": report["file"] + (f" ({report['parts']} parts)" if report["parts"] > 1 else ""),
        "Name": report["name"] and brief(report["name"]),
        "Holds": ", ".join(filter(None, (report["contents"], report["family"]))),
        "Architecture": brief(report["architecture"] or "not tagged"),
        "Folder": report["folder"],
        "Node": report["node"],
        "Type": [
            f"{', '.join(use['types']) or 'any'} for {use['models']}"
            + (f" ({use['node']})" if use["node"] != report["node"] else "")
            for use in report["uses"]
        ],
        "Parameters": f"{parameters} in {report['tensors']} tensors",
        "Size": [
            size_text(report["bytes"]),
            *(f"{size_text(n)} as {name}" for name, n in report["bytes_by_type"].items()),
        ],
        "Tokenizer": f"{brief(tokenizer['kind'])}{brief(rules)}, {tokenizer['tokens']:,} tokens"
        if tokenizer
        else "none",
        "Projector": report["projector"],
        "Missing": some(report["missing"], 6) or "nothing",
        "Note": report["notes"],
    }
    rows = []
    for label, value in lines.items():
        for n, line in enumerate([value] if isinstance(value, str) else value or []):
            rows.append(f"{'' if n else label + ':':<14}{printable(line)}")
    return "\n".join(rows)


def tokens_as_text(ids: list[int], pieces: list[str]) -> str:
    rows = (f"{token:>7}  '{printable(piece)}'" for token, piece in zip(ids, pieces, strict=True))
    return "\n".join([f"{len(ids)} token{'s' * (len(ids) != 1)}", *rows])
