"""The folder that `lazygguf encode --output-dir` writes. docs/encoding.md describes its format.

The shards alone say what is done. Each appears whole or not at all, and is named for its prompts.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import GGUFError, brief, printable
from ..storage import results
from ..storage.atomic import PARTIAL_FILES, replacing, write_whole
from ..storage.fingerprints import fingerprint
from .bulk import ShardEntry
from .prompt_files import Prompt, group_by_text

logger = logging.getLogger("lazygguf")

FORMAT, FORMAT_VERSION = "lazygguf.shards", 1
SETTINGS, INDEX = "settings.json", "index.jsonl"

_SHARD = re.compile(r"shard-[0-9a-f]{16}\.safetensors")
_ANOTHER_FOLDER = "Choose another --output-dir."


class ShardSlot(NamedTuple):
    """Where a result is: the shard's file name, and the entry's number in it."""

    shard: str
    number: int


class OutputFolder:
    """A `bulk.Writer` that stores each shard at once, and takes up what earlier runs have left.

    finished: where the result of each stored prompt is.
    failed: the prompts that an earlier run had to leave out.
    """

    def __init__(self, path: str, prompts: Sequence[Prompt], settings: dict[str, Any]) -> None:
        self.path, self.settings = Path(path), {FORMAT: FORMAT_VERSION, **settings}
        self._prompts, self._by_text = prompts, group_by_text(prompts)
        self.finished: dict[str, ShardSlot] = {}
        self.failed: set[str] = set()
        if self.path.exists() and not self.path.is_dir():
            raise GGUFError(path, "this is not a folder", _ANOTHER_FOLDER)
        self.path.mkdir(parents=True, exist_ok=True)
        shards = sorted(file.name for file in self.path.iterdir() if _SHARD.fullmatch(file.name))
        self._check_settings(shards)
        for partial in self.path.glob(PARTIAL_FILES):
            partial.unlink(missing_ok=True)
        for name in shards:
            self._read_shard(name)
        self._rewrite_index()

    def _check_settings(self, shards: Sequence[str]) -> None:
        """Refuse a folder that was made with other settings, or by another program."""
        if not (self.path / SETTINGS).exists():
            if shards or (self.path / INDEX).exists():
                found = f"it has {shards[0] if shards else INDEX}, but no {SETTINGS}"
                raise GGUFError(self.path, found, _ANOTHER_FOLDER)
            return
        try:
            stored = json.loads((self.path / SETTINGS).read_bytes())
            version = stored[FORMAT]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            found = f"its {SETTINGS} is damaged, or is another program's"
            raise GGUFError(self.path, found, _ANOTHER_FOLDER) from error
        if version != FORMAT_VERSION:
            found = f"it is of format version {brief(version)}"
            raise GGUFError(self.path, found, "Update lazygguf, or choose another --output-dir.")
        if differences := list(_differences(stored, self.settings)):
            found = f"it was made with other settings ({'; '.join(differences)})"
            raise GGUFError(self.path, found, "Give the same again, or another --output-dir.")

    def _read_shard(self, name: str) -> None:
        """Record which prompts a stored shard has, or remove it if it is damaged."""
        try:
            with safe_open(self.path / name, "pt") as file:
                entries = results.record_of(file, FORMAT)["entries"]
                done = [(entry["prompt"], entry["result"] is not None) for entry in entries]
        except (SafetensorError, ValueError, KeyError, TypeError):
            path = printable(str(self.path / name))
            logger.warning("lazygguf: %s is damaged, and is replaced.", path)
            (self.path / name).unlink()
            return
        self._record(name, done)

    def _record(self, shard: str, done: Iterable[tuple[str, bool]]) -> None:
        for number, (prompt, has_result) in enumerate(done):
            if has_result:
                self.finished.setdefault(prompt, ShardSlot(shard, number))
            else:
                self.failed.add(prompt)

    def add_shard(self, entries: Sequence[ShardEntry]) -> None:
        tensors: dict[str, Tensor] = {}
        records = [
            entry._asdict() | {"result": results.flatten(entry.result, tensors, f".{number}")}
            for number, entry in enumerate(entries)
        ]
        done = [(entry.prompt, entry.result is not None) for entry in entries]
        name = f"shard-{fingerprint(done)[:16]}.safetensors"
        if not (self.path / SETTINGS).exists():
            write_whole(self.path / SETTINGS, json.dumps(self.settings, indent=2).encode() + b"\n")
        record = {"version": FORMAT_VERSION, "entries": records}
        write_whole(self.path / name, results.as_file(tensors, FORMAT, record))
        self._record(name, done)
        self._extend_index(prompt for entry in entries for prompt in self._by_text[entry.prompt])

    def finish(self) -> None:
        self._rewrite_index()

    def read_entries(self, prompts: Iterable[str]) -> Iterator[ShardEntry]:
        """Read the entries of finished prompts, shard by shard."""
        numbers: dict[str, list[int]] = {}
        for shard, number in (self.finished[prompt] for prompt in prompts):
            numbers.setdefault(shard, []).append(number)
        for shard, wanted in numbers.items():
            with safe_open(self.path / shard, "pt") as file:
                records = results.record_of(file, FORMAT)["entries"]
                for record in (records[number] for number in wanted):
                    result = results.unflatten(record["result"], file.get_tensor)
                    yield ShardEntry(record["prompt"], result, record["checksum"])

    def _index_lines(self, prompts: Iterable[Prompt]) -> Iterator[str]:
        for prompt in prompts:
            if not prompt.problem and (place := self.finished.get(prompt.text)):
                line = {"source": prompt.source or None, "prompt": prompt.text, **place._asdict()}
                yield json.dumps(line) + "\n"

    def _extend_index(self, prompts: Iterable[Prompt]) -> None:
        with (self.path / INDEX).open("a", encoding="ascii", newline="") as index:
            index.writelines(self._index_lines(prompts))

    def _rewrite_index(self) -> None:
        """Write the index in the prompts' order.

        Prompts that only earlier runs had come last, with no source.
        """
        if not (self.path / SETTINGS).exists():
            return
        earlier = sorted(self.finished.keys() - self._by_text.keys())
        lines = self._index_lines([*self._prompts, *(Prompt(text, "") for text in earlier)])
        with (
            replacing(self.path / INDEX) as partial,
            partial.open("w", encoding="ascii", newline="") as index,
        ):
            index.writelines(lines)


def _differences(stored: dict[str, Any], wanted: dict[str, Any]) -> Iterator[str]:
    """Describe each setting that differs.

    A model is known by its contents, so it may be renamed.
    """
    if ("comfyui" in stored) != ("comfyui" in wanted):
        yield "with --comfyui" if "comfyui" in stored else "without --comfyui"
        return
    for key, value in wanted.items():
        if key == "files" and stored.get(key) != value:
            yield f"other files than these, the first named {brief(stored.get('model'))}"
        elif key not in ("files", "model") and stored.get(key) != value:
            yield f"{key} {brief(json.dumps(stored.get(key)))}, not {json.dumps(value)}"
