"""The files that `lazygguf encode --per-caption` writes. docs/encoding.md describes their format.

They may lie among a training set's own files, so each says all about itself, and nothing else is
written.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import GGUFError, brief
from ..storage import results
from ..storage.atomic import remove_dead_partials, write_whole
from ..storage.inputs import InputFiles
from .bulk import ShardEntry
from .folder import differences_of
from .prompts.prompt import Prompt

FORMAT, FORMAT_VERSION = "lazygguf.caption", 1

_OTHERWISE = "Give --force to replace it, or another --output-dir."


def _path_of(folder: Path, caption: Prompt) -> Path:
    return (folder / caption.source).with_suffix(".safetensors")


def _paths_by_text(folder: Path, captions: Sequence[Prompt]) -> dict[str, list[Path]]:
    """Name each caption's file, and refuse two captions that would have one on Windows."""
    paths: dict[str, list[Path]] = {}
    sources: dict[str, str] = {}
    for caption in (each for each in captions if not each.problem):
        path = _path_of(folder, caption)
        if (other := sources.setdefault(str(path).casefold(), caption.source)) != caption.source:
            found = f"both {brief(other)} and {brief(caption.source)} would be written to this file"
            raise GGUFError(path, found, "Rename or remove one of them.")
        paths.setdefault(caption.text, []).append(path)
    return paths


def _record_in(path: Path) -> dict[str, Any] | None:
    """Return what a file of ours says of itself, or None for any other."""
    try:
        with safe_open(path, "np") as file:
            record = results.record_of(file, FORMAT)
            return record if record["version"] == FORMAT_VERSION else None
    except (SafetensorError, OSError, ValueError, KeyError, TypeError):
        return None


class CaptionFiles:
    """A `bulk.Writer` that stores each caption's result under the caption's name.

    A file whose caption has been edited or cannot be read is removed before any is encoded, so that
    no run which is stopped or fails can leave an encoding of the old text.
    """

    failed = frozenset[str]()

    def __init__(
        self,
        folder: str,
        captions: Sequence[Prompt],
        settings: dict[str, Any],
        inputs: InputFiles,
        force: bool,
    ) -> None:
        if Path(folder).exists() and not Path(folder).is_dir():
            raise GGUFError(folder, "this is not a folder", "Choose another --output-dir.")
        self._paths, self._settings = _paths_by_text(Path(folder), captions), settings
        existing = {p: text for text, paths in self._paths.items() for p in paths if p.exists()}
        outdated = [p for p, text in existing.items() if not self._is_current(p, text, force)]
        unreadable = (each for each in captions if each.problem and Path(each.source).suffix)
        of_unreadable = {_path_of(Path(folder), each) for each in unreadable} - existing.keys()
        outdated += [path for path in of_unreadable if _record_in(path)]
        for path in outdated:
            inputs.refuse_to_replace(path)
        for path in outdated:
            path.unlink()
        self.finished = {
            text for text, paths in self._paths.items() if all(map(Path.exists, paths))
        }
        for parent in {path.parent for paths in self._paths.values() for path in paths}:
            parent.mkdir(parents=True, exist_ok=True)
            remove_dead_partials(parent)

    def _is_current(self, path: Path, text: str, force: bool) -> bool:
        """Tell whether a file can be kept, and refuse one that only --force may replace."""
        if (record := _record_in(path)) is None:
            found = "this file exists, and is damaged or is no caption's encoding"
        elif differences := list(differences_of(record["settings"], self._settings)):
            found = f"it was made with other settings ({'; '.join(differences)})"
        else:
            return bool(record["prompt"] == text)
        if not force:
            raise GGUFError(path, found, _OTHERWISE)
        return False

    def read_entries(self, prompts: Iterable[str]) -> Iterator[ShardEntry]:
        for prompt in prompts:
            with safe_open(self._paths[prompt][0], "pt") as file:
                record = results.record_of(file, FORMAT)
                result = results.unflatten(record["result"], file.get_tensor)
            yield ShardEntry(prompt, result, record["checksum"])

    def add_shard(self, entries: Sequence[ShardEntry]) -> None:
        for entry in (each for each in entries if each.result is not None):
            tensors: dict[str, Tensor] = {}
            record = {"version": FORMAT_VERSION, "settings": self._settings, **entry._asdict()}
            record["result"] = results.flatten(entry.result, tensors)
            contents = results.as_file(tensors, FORMAT, record)
            for path in self._paths[entry.prompt]:
                write_whole(path, contents)
            self.finished.add(entry.prompt)

    def finish(self) -> None:
        """Do nothing, because each file is whole once it is written."""
