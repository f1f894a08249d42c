"""Finds the safetensors files that make up one model.

An index says which they are, whatever their names. Without one, their names must leave no doubt.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import DOWNLOAD_AGAIN, GGUFError, brief, some

# How transformers and diffusers name a folder's weights, without `.safetensors`.
_USUAL_STEMS = ("model", "diffusion_pytorch_model")

# A variant, such as .fp16, may stand on either side of these two words.
_INDEX = re.compile(r"(.*)\.safetensors\.index(.*)\.json", re.IGNORECASE)
_SHARD = re.compile(r"(.*?)[-_. ]*([0-9]+)[-_. ]*of[-_. ]*([0-9]+)(.*)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"[0-9]+(?=[^0-9]*$)")

_DOWNLOAD_THEM = "Download them into the same folder."


@dataclass(frozen=True)
class ShardSet:
    """The files of one model, which may be a single one.

    weight_map: the file of each tensor, as far as `index` says.
    """

    files: list[Path]
    index: Path | None = None
    weight_map: dict[str, Path] = field(default_factory=dict)

    @property
    def has_usual_names(self) -> bool:
        """Whether these are a Hugging Face folder's weights, and not just files in a folder."""
        return bool(self.index) or re.split(r"[.-]", self.files[0].name)[0] in _USUAL_STEMS


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise GGUFError(path, f"this is not JSON ({brief(error)})", DOWNLOAD_AGAIN) from error
    if not isinstance(document, dict):
        raise GGUFError(path, "this is not a JSON object", DOWNLOAD_AGAIN)
    return document


def _visible(folder: Path) -> list[Path]:
    """List a folder without hidden files, such as the `._` twins that macOS adds."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _weights_files(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.suffix.lower() == ".safetensors"]


def _indexes(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if _INDEX.fullmatch(path.name)]


def _read_index(index: Path) -> ShardSet:
    names = read_json(index).get("weight_map")
    if not names or not isinstance(names, dict) or {*map(type, names.values())} != {str}:
        raise GGUFError(index, "this index has no weight_map of file names", DOWNLOAD_AGAIN)
    for name in map(PureWindowsPath, set(names.values())):
        if name.anchor or ".." in name.parts:
            found = f"this index names a file outside its folder, {brief(name.as_posix())}"
            raise GGUFError(index, found, "Use the model's own index.")
    weight_map = {key: index.parent / name for key, name in names.items()}
    return ShardSet(sorted(set(weight_map.values())), index, weight_map)


def _complete(shards: ShardSet) -> ShardSet:
    if missing := [path.name for path in shards.files if not path.is_file()]:
        assert shards.index
        remedy = f"{_DOWNLOAD_THEM} If the index is left from older weights, remove it."
        raise GGUFError(shards.index, f"the shards {some(missing)} are missing", remedy)
    return shards


def _set_name(path: Path) -> tuple[str, int | None]:
    """Return the model's name and the count of shards, which all files of one set share."""
    if match := _SHARD.fullmatch(path.stem):
        return match[1] + match[4], int(match[3])
    return path.stem, None


def _tensor_names(path: Path) -> set[str]:
    try:
        with safe_open(path, "np") as file:
            return set(file.keys())
    except (SafetensorError, OSError):
        return set()


def _refuse_numbered_siblings(path: Path) -> None:
    """Refuse a file that may be a shard although its name gives no count, such as `model-1`.

    Numbered versions of a model have the same tensors. Shards have none in common.
    """
    pattern = _LAST_NUMBER.sub("/", path.stem)
    if pattern == path.stem or not (own := _tensor_names(path)):
        return
    siblings = [p for p in _weights_files(path.parent) if _LAST_NUMBER.sub("/", p.stem) == pattern]
    names = [_tensor_names(sibling) for sibling in siblings if sibling.name != path.name]
    if any(names) and all(own.isdisjoint(theirs) for theirs in names):
        found = f"{some(p.name for p in siblings)} may be shards of one model, but have no index"
        remedy = (
            "Download its .safetensors.index.json, or name them like model-1-of-2.safetensors. "
            "If this file is a whole model, move it to a folder of its own."
        )
        raise GGUFError(path, found, remedy)


def _by_names(path: Path) -> ShardSet:
    """Return a file with the others that its name implies, all of which must be there."""
    if (match := _SHARD.fullmatch(path.stem)) is None:
        _refuse_numbered_siblings(path)
        return ShardSet([path])
    beside = {path, *(p for p in _weights_files(path.parent) if _set_name(p) == _set_name(path))}
    files = sorted(beside)
    numbers, count = [int(_SHARD.sub(r"\2", file.stem)) for file in files], int(match[3])
    if len(set(numbers)) < len(numbers) or max(numbers) > count:
        found = f"the numbers of the shards {some(file.name for file in files)} do not make one set"
        raise GGUFError(path, found, "Move the files that do not belong to another folder.")
    # Where a set begins at 0, as GPT-OSS's does, its count is its last number.
    if absent := [n for n in range(1, min(count, len(files) + 9) + 1) if n not in numbers]:
        before, after = path.name[: match.start(2)], path.name[match.end(2) :]
        names = (f"{before}{number:0{len(match[2])}}{after}" for number in absent)
        remedy = f"{_DOWNLOAD_THEM} If they are numbered from 0, download their index too."
        raise GGUFError(path, f"the shards {some(names)} are missing", remedy)
    return ShardSet(files)


def _of_file(path: Path) -> ShardSet:
    if _INDEX.fullmatch(path.name):
        return _complete(_read_index(path))
    path.stat()
    naming = [each for each in map(_read_index, _indexes(path.parent)) if path in each.files]
    if any(each.weight_map != naming[0].weight_map for each in naming):
        found = f"several indexes name it: {some(each.index.name for each in naming if each.index)}"
        raise GGUFError(path, found, "Give one of those as the source.")
    return _complete(naming[0]) if naming else _by_names(path)


def _no_model_in(folder: Path) -> GGUFError:
    if parts := sorted({path.parent.name for path in folder.glob("*/*.safetensors")}):
        found = f"this folder has its models in {some(parts, 8)}"
        return GGUFError(folder, found, "Name one of those folders.")
    found = "this folder has no safetensors file"
    return GGUFError(folder, found, "Download the model as safetensors: pickles are not read.")


def _of_folder(folder: Path) -> ShardSet:
    indexes = {_INDEX.sub(r"\1\2", path.name): path for path in _indexes(folder)}
    listed = {file for index in indexes.values() for file in _read_index(index).files}
    # An index outranks the files of its model's name that it does not list, which are older.
    sets = {_set_name(path): path for path in _weights_files(folder) if path not in listed}
    candidates = [*indexes.items(), *((n, p) for (n, _), p in sets.items() if n not in indexes)]
    usual = [path for name, path in candidates if name in _USUAL_STEMS]
    if not (paths := usual or [path for _, path in candidates]):
        raise _no_model_in(folder)
    if len(paths) > 1:
        found = f"this folder has several models or sets of shards: {some(p.name for p in paths)}"
        raise GGUFError(folder, found, "Name one of the files.")
    return _of_file(paths[0])


def find_shards(path: Path) -> ShardSet:
    """Return a model's files, given its folder, its index, its file or any one of its shards."""
    return _of_folder(path) if path.is_dir() else _of_file(path)
