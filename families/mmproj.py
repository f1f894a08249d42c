"""Finds the projector (mmproj) that belongs to an encoder, by what it holds."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from difflib import SequenceMatcher

from gguf import GGMLQuantizationType

from ..container import GGUFFile, is_gguf_name, is_later_part, read_gguf
from ..errors import GGUFError, brief, printable, some
from . import Family, Projector, find_projector, names, projector_type

logger = logging.getLogger("lazygguf")

# What a file's name says of the copy rather than the model: role, precision, a browser's count.
_NOISE = re.compile(
    r"mmproj|\(\d+\)|(?<![a-z0-9])(i1|ud|b?fp?(16|32)|[it]?q\d(_[a-z0-9]{1,3})*)(?![a-z0-9])"
)


def check_pair(family: Family, encoder: GGUFFile, projector: GGUFFile) -> Projector:
    tower, wide = find_projector(projector), names.width(encoder)
    remedy = f"Use the mmproj file published with {os.path.basename(encoder.path)}."
    if tower is None or tower not in family.projectors:
        kind = tower.name if tower else f"'{brief(projector_type(projector))}'"
        raise GGUFError(
            projector.path, f"this {kind} projector does not fit a {family.name} encoder", remedy
        )
    names.check(tower, projector)
    name, axis = tower.output
    shape = projector.tensors[name].shape
    if len(shape) != 2 or shape[axis] != wide:
        found = f"this projector's output {shape} does not fit an encoder {wide} wide"
        raise GGUFError(projector.path, found, remedy)
    return tower


def projectors_beside(path: str) -> list[GGUFFile]:
    """For a link, those in the link's folder. A neighbour's faults never stop this file."""
    folder, found = os.path.dirname(os.path.abspath(path)), []
    for name in sorted(os.listdir(folder)):
        neighbour = os.path.join(folder, name)
        if is_gguf_name(name) and not is_later_part(name) and os.path.isfile(neighbour):
            with contextlib.suppress(GGUFError):
                found.append(read_gguf(neighbour, architecture="clip"))
    return found


def fitting_projectors(family: Family, encoder: GGUFFile) -> list[GGUFFile]:
    found = []
    for projector in projectors_beside(encoder.path) if family.projectors else ():
        with contextlib.suppress(GGUFError):
            check_pair(family, encoder, projector)
            found.append(projector)
    return found


def _likeness(encoder: GGUFFile, projector: GGUFFile) -> tuple[float, bool]:
    ours, theirs = (
        re.sub(
            r"[\W_]", "", _NOISE.sub("", os.path.splitext(os.path.basename(file.path))[0].lower())
        )
        for file in (encoder, projector)
    )
    same_title = encoder.get("general.name", "") == projector.get("general.name", "") != ""
    return SequenceMatcher(None, ours, theirs).ratio(), same_title


def _identity(projector: GGUFFile) -> tuple[str, bytes]:
    """Its title and one norm's values, which every precision of a model stores alike."""
    norms = (
        t
        for t in projector.tensors.values()
        if t.qtype == GGMLQuantizationType.F32 and len(t.shape) == 1
    )
    values = b""
    if norm := max(norms, key=lambda t: t.name, default=None):
        with open(norm.path, "rb") as file:
            file.seek(norm.offset)
            values = file.read(min(norm.nbytes, 4096))
    return projector.get("general.name", ""), values


def choose_projector(encoder: GGUFFile, fitting: list[GGUFFile]) -> GGUFFile | None:
    """The closest name wins, and among copies of one model the most precise."""
    if len(fitting) < 2:
        return next(iter(fitting), None)
    best = max(_likeness(encoder, projector) for projector in fitting)
    tied = [projector for projector in fitting if _likeness(encoder, projector) == best]
    if len(tied) > 1 and len(set(map(_identity, tied))) > 1:
        raise GGUFError(
            encoder.path,
            "projectors of different models fit equally well: "
            + some(os.path.basename(p.path) for p in tied),
            "Choose one, or none, in the loader's mmproj input.",
        )
    chosen = max(tied, key=lambda projector: sum(t.nbytes for t in projector.tensors.values()))
    logger.info(
        "lazygguf: of %d fitting projectors, chose %s", len(fitting), printable(chosen.path)
    )
    return chosen
