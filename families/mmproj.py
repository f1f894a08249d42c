"""Chooses the projector (mmproj) that belongs to an encoder, by what the files hold.

`gguf_clip_loader`, the nodes and Inspect all ask `choose_mmproj`, so they cannot disagree.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
from difflib import SequenceMatcher
from typing import NamedTuple

from gguf import GGMLQuantizationType

from ..container import GGUFFile, is_gguf_name, is_later_part, read_architecture, read_gguf
from ..errors import GGUFError, StrPath, brief, printable, some
from . import ollama
from .detect import FileKind, IdentifiedFile, identify, projector_type
from .names import embedding_length
from .schema import Family, Projector
from .validate import check_tensors

logger = logging.getLogger("lazygguf")

# The two values of a loader's `mmproj` input that are not files.
AUTO, NONE = "auto", "none"

# llama.cpp tags every projector so. Other writers leave the tag out.
PROJECTOR_ARCHITECTURES = ("clip", "")

# These parts of a file's name say nothing of the model: its role, its precision, a browser's count.
_NOT_THE_MODEL = re.compile(
    r"mmproj|\(\d+\)|(?<![a-z0-9])(i1|ud|b?fp?(16|32)|[it]?q\d(_[a-z0-9]{1,3})*)(?![a-z0-9])"
)

# Nor do these words of a title: a folder's usual name, a publisher, a snapshot's hash.
_NOT_IN_A_MODELS_NAME = re.compile(r"models?|hf|gguf|google|unsloth|[0-9a-f]{32,}")


class Mmproj(NamedTuple):
    """A projector's file that has been found to fit its encoder.

    is_automatic: whether it was found and not asked for. Its faults then do not stop a load.
    """

    file: GGUFFile
    projector: Projector
    is_automatic: bool = False


def choose_mmproj(
    encoder: IdentifiedFile, wanted: IdentifiedFile | StrPath | None = AUTO
) -> Mmproj | None:
    """Return the projector to load with an encoder, if there is one.

    `wanted` is a projector or its path, AUTO to look in and beside the encoder, or NONE.
    """
    if wanted is None or wanted == NONE:
        return None
    if wanted == AUTO:
        found = _tower_inside(encoder) or _best_neighbour(encoder)
        return found._replace(is_automatic=True) if found else None
    given = wanted if isinstance(wanted, IdentifiedFile) else read_projector(wanted)
    return _pair(encoder.family, encoder.file, given) if encoder.family else None


def read_projector(path: StrPath) -> IdentifiedFile:
    found = identify(read_gguf(path))
    if found.kind != FileKind.PROJECTOR:
        remedy = "Set the mmproj input to auto."
        raise GGUFError(path, f"this is a {found.kind.value}, not a projector", remedy)
    return found


def projector_paths_beside(path: str) -> list[str]:
    """List the files in this one's folder that may be projectors. A link's folder is its own."""
    folder, found = os.path.dirname(os.path.abspath(path)), []
    try:
        names = sorted(os.listdir(folder))
    except OSError:  # A folder may let its files be read, but not listed.
        return []
    for name in names:
        neighbour = os.path.join(folder, name)
        if is_gguf_name(name) and not is_later_part(name) and os.path.isfile(neighbour):
            # A neighbour's faults never stop this file from loading.
            with contextlib.suppress(GGUFError):
                if read_architecture(neighbour) in PROJECTOR_ARCHITECTURES:
                    found.append(neighbour)
    return found


def _pair(family: Family, encoder: GGUFFile, given: IdentifiedFile) -> Mmproj:
    file, projector, width = given.file, given.projector, embedding_length(encoder)
    remedy = f"Use the mmproj file published with {os.path.basename(encoder.path)}."
    if projector is None or projector not in family.projectors:
        kind = projector.name if projector else f"'{brief(projector_type(file))}'"
        found = f"this {kind} projector does not fit a {family.name} encoder"
        raise GGUFError(file.path, found, remedy)
    check_tensors(projector, file)
    name, axis = projector.output
    shape = file.tensors[name].shape
    if len(shape) != 2 or shape[axis] != width:
        found = f"this projector's output {shape} does not fit an encoder {width} wide"
        raise GGUFError(file.path, found, remedy)
    return Mmproj(file, projector)


def warn_of_leaving_out(tower: GGUFFile, error: GGUFError) -> None:
    message = "lazygguf: the vision tower in %s is left out, so only text works: %s."
    logger.warning(message, printable(tower.path), printable(error.found))


def _tower_inside(encoder: IdentifiedFile) -> Mmproj | None:
    family, tower = encoder.family, ollama.tower_inside(encoder.file)
    if family is None or tower is None or not family.projectors:
        return None
    try:
        return _pair(family, encoder.file, identify(tower))
    except GGUFError as error:
        warn_of_leaving_out(tower, error)
        return None


def _fitting_neighbours(encoder: IdentifiedFile) -> list[Mmproj]:
    if encoder.family is None or not encoder.family.projectors:
        return []
    fitting = []
    for path in projector_paths_beside(encoder.file.path):
        if path != os.path.abspath(encoder.file.path):
            with contextlib.suppress(GGUFError):
                fitting.append(_pair(encoder.family, encoder.file, read_projector(path)))
    return fitting


def _model_in_title(title: str) -> str:
    """Return what a title says of the model, which may be nothing."""
    words = re.findall(r"[^\W_]+", _NOT_THE_MODEL.sub(" ", title.lower()))
    words = [word for word in words if not _NOT_IN_A_MODELS_NAME.fullmatch(word)]
    # The converter takes the title from a folder, such as Qwen_Qwen3-VL-4B.
    has_publisher = len(words) > 1 and words[1].startswith(words[0])
    return "".join(words[1:] if has_publisher else words)


def _titles_differ(encoder: GGUFFile, projector: GGUFFile) -> tuple[str, str] | None:
    """Return what the two files' metadata calls them, if it says that they are other models."""
    for key in ("general.name", "general.finetune"):
        titles = str(encoder.metadata.get(key, "")), str(projector.metadata.get(key, ""))
        ours, theirs = map(_model_in_title, titles)
        if ours and theirs and ours != theirs:
            return titles
    return None


def _best_neighbour(encoder: IdentifiedFile) -> Mmproj | None:
    """Choose among the fitting projectors in the folder, but not one of another fine-tune."""
    own, others = [], []
    for mmproj in _fitting_neighbours(encoder):
        if titles := _titles_differ(encoder.file, mmproj.file):
            others.append((mmproj.file.path, *map(brief, titles)))
        else:
            own.append(mmproj)
    if others and not own:
        path, ours, theirs = others[0]
        logger.warning(
            "lazygguf: %s is left out, so only text works: it is of '%s', and the encoder is '%s'. "
            "If they share one vision tower, choose it as the mmproj.",
            printable(path),
            theirs,
            ours,
        )
    return _best(encoder.file, own)


def _model_in_file_name(file: GGUFFile) -> str:
    stem, _ = os.path.splitext(os.path.basename(file.path))
    return re.sub(r"[\W_]", "", _NOT_THE_MODEL.sub("", stem.lower()))


def _rank(encoder: GGUFFile, mmproj: Mmproj) -> tuple[bool, float, bool]:
    """Return the key by which the highest projector is chosen.

    A tower that ComfyUI cannot run comes last, unless its title shows it to be the encoder's.
    """
    title = encoder.get("general.name", "")
    same_title = bool(title) and title == mmproj.file.get("general.name", "")
    matcher = SequenceMatcher(None, _model_in_file_name(encoder), _model_in_file_name(mmproj.file))
    return mmproj.projector.in_comfyui or same_title, matcher.ratio(), same_title


def _fingerprint(file: GGUFFile) -> tuple[str, bytes]:
    """Return the title and one norm's values, which every precision of a model stores alike."""
    f32 = GGMLQuantizationType.F32
    norms = [info for info in file.tensors.values() if info.qtype == f32 and len(info.shape) == 1]
    values = b""
    if norm := max(norms, key=lambda info: info.name, default=None):
        with open(norm.path, "rb") as handle:
            handle.seek(norm.offset)
            values = handle.read(min(norm.nbytes, 4096))
    return file.get("general.name", ""), values


def _size(mmproj: Mmproj) -> int:
    return sum(info.nbytes for info in mmproj.file.tensors.values())


def _best(encoder: GGUFFile, fitting: list[Mmproj]) -> Mmproj | None:
    """Choose the projector with the closest name, and among copies of one the most precise."""
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    ranks = [_rank(encoder, mmproj) for mmproj in fitting]
    best_rank = max(ranks)
    tied = [mmproj for mmproj, rank in zip(fitting, ranks, strict=True) if rank == best_rank]
    if len(tied) > 1 and len({_fingerprint(mmproj.file) for mmproj in tied}) > 1:
        # ComfyUI would run none of these, so the doubt must not stop it from encoding text.
        if not any(mmproj.projector.in_comfyui for mmproj in tied):
            return None
        names = some(os.path.basename(mmproj.file.path) for mmproj in tied)
        raise GGUFError(
            encoder.path,
            f"projectors of different models fit equally well: {names}",
            "Choose one, or none, in the loader's mmproj input.",
        )
    chosen = max(tied, key=_size)
    path = printable(chosen.file.path)
    logger.info("lazygguf: of %d fitting projectors, chose %s", len(fitting), path)
    return chosen
