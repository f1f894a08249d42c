"""A whole model: one GGUF file, or all the parts of a split one."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import GGUFError, StrPath, brief
from . import limits
from .header import Header, TensorInfo, read_header

T = TypeVar("T")

# A part is named as by llama.cpp's `llama_split_path`.
_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)

# With a tensor's name after it, this key has the shape of one that is stored as whole blocks.
ORIGINAL_SHAPE_KEY = "comfy.gguf.orig_shape."


@dataclass(frozen=True)
class GGUFMetadata:
    """A model's key-value pairs, which include its hyperparameters. `path` is for messages."""

    path: str
    metadata: dict[str, Any]

    @property
    def architecture(self) -> str:
        """The value of `general.architecture`, or empty for an untagged file."""
        return self.get("general.architecture", "")

    def get(self, key: str, default: T) -> T:
        """Return a scalar of the default's type. `{arch}` in the key is the architecture."""
        if "{arch}" in key:
            key = key.replace("{arch}", self.architecture)
        value, kind = self.metadata.get(key, default), type(default)
        if type(value) is not kind and not (type(value) is int and kind in (float, bool)):
            found = f"the key {brief(key)} holds {brief(value)}, where a {kind.__name__} belongs"
            raise GGUFError(self.path, found)
        return kind(value)  # type: ignore[call-arg]

    def count(self, key: str, default: int = 0) -> int:
        """Return a positive integer, which the file must have unless there is a default."""
        value = self.get(key, default)
        if value < 1:
            key = key.replace("{arch}", self.architecture)
            raise GGUFError(self.path, f"the key {brief(key)} is missing or not positive")
        return value


@dataclass(frozen=True)
class GGUFFile(GGUFMetadata):
    """The header of a model. For a split one, `path` is the first part and `tensors` has all."""

    tensors: dict[str, TensorInfo]


def is_gguf_name(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def is_later_part(name: str) -> bool:
    """Return whether this is a part of a split model, other than the first."""
    match = _PART.fullmatch(name)
    return match is not None and int(match[2]) > 1


def split_model_of(name: str) -> tuple[str, ...]:
    """Return a value that the names of all parts of one model share, and no other name."""
    match = _PART.fullmatch(name)
    return (match[1], match[3]) if match and int(match[2]) > 0 else (name,)


def part_paths(path: str) -> list[str]:
    """Return the files that the name of any one part implies. Links are not resolved."""
    match = _PART.fullmatch(path)
    if match is None or not 1 <= int(match[2]) <= int(match[3]) <= limits.PARTS:
        return [path]
    stem, _, count, extension = match.groups()
    return [_existing(f"{stem}-{n:05}-of-{count}", extension) for n in range(1, int(count) + 1)]


def _existing(stem: str, extension: str) -> str:
    spellings = [stem + end for end in (extension, ".gguf", ".GGUF")]
    return next(filter(os.path.exists, spellings), spellings[0])


def read_gguf(path: StrPath) -> GGUFFile:
    """Read the header of a model, given its file or any of its parts. No weights are read."""
    path = os.fspath(path)
    header = read_header(path)
    file = GGUFFile(path, header.metadata, header.tensors)
    count = file.get("split.count", 1)
    return _join_parts(path, header, count) if count > 1 else file


def _join_parts(path: str, given: Header, count: int) -> GGUFFile:
    """Put the parts together, with the checks of llama.cpp's `llama_model_loader`."""
    if count > limits.PARTS:
        raise GGUFError(path, f"the number of parts is {count}, past the limit of {limits.PARTS}")
    paths = part_paths(path)
    if len(paths) != count:
        raise GGUFError(
            path,
            f"this is one of {count} parts, but its name does not say where the others are",
            f"Name the parts like model-00001-of-{count:05}.gguf, in one folder.",
        )
    parts = []
    for part in paths:
        if not os.path.exists(part):
            found = f"the part {os.path.basename(part)} is missing"
            raise GGUFError(path, found, "Download it into the same folder.")
        header = given if part == path else read_header(part)
        parts.append(GGUFFile(part, header.metadata, header.tensors))

    def foreign(part: GGUFFile, why: str) -> GGUFError:
        found = f"{os.path.basename(part.path)} is a part of a different model: {why}"
        return GGUFError(path, found, "Download all the parts of one model again.")

    first, tensors = parts[0], dict[str, TensorInfo]()
    total = first.get("split.tensors.count", 0)
    for number, file in enumerate(parts):
        if (file.get("split.no", number), file.get("split.count", 1)) != (number, count):
            raise foreign(file, f"it is not part {number + 1} of {count}")
        for key in ("split.tensors.count", "general.architecture", "general.name"):
            ours, theirs = first.metadata.get(key), file.metadata.get(key)
            if ours is not None and theirs is not None and str(ours) != str(theirs):
                raise foreign(file, f"its {key} is {brief(theirs)}, not {brief(ours)}")
        if repeated := tensors.keys() & file.tensors.keys():
            raise foreign(file, f"it repeats the tensor {brief(min(repeated))}")
        tensors.update(file.tensors)
    if total and len(tensors) != total:
        raise foreign(parts[-1], f"the parts hold {len(tensors)} tensors, not {total}")
    return GGUFFile(first.path, first.metadata, tensors)
