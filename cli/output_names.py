"""The usual names of the files that `quantize` names itself."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ..quantize.source_card import repository_of
from .type_in_name import without_types

_ENDING = re.compile(
    r"([-_. ]*[0-9]+[-_. ]*of[-_. ]*[0-9]+)?\.(gguf|sft|safetensors.*)$", re.IGNORECASE
)
# These say only what a part of a Hugging Face repository is.
_PART = re.compile(r"(model|diffusion_pytorch_model|transformer|unet|text_encoder)(_[0-9])?")
_WEIGHTS = ("model", "diffusion_pytorch_model", "transformer", "unet")


def file_stem(name: str) -> str:
    """Return a name that every system allows for a file, and that is no path."""
    return re.sub(r"[^\w.+-]+", "-", name).strip("-._")[:150] or "model"


def model_name(source: str) -> str:
    """Return the name of the model at `source`, without its type."""
    path, parts = Path(os.path.abspath(source)), []
    while _PART.fullmatch(name := without_types(_ENDING.sub("", path.name))) and path.name:
        parts += [] if name in _WEIGHTS else [name]
        path = path.parent
    if path.parent.name == "snapshots" and (repository := repository_of(path)):
        name = repository.rpartition("/")[2]
    return file_stem("-".join([name, *reversed(parts)]))


def mmproj_name(model: str, mix: str) -> str:
    return f"mmproj-{model}-{mix}.gguf"
