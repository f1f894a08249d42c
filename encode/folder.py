"""The folder that `lazygguf encode --output-dir` writes. docs/encoding.md describes its format.

The shards alone say what is done. Each appears whole or not at all, and is named for its prompts.
"""

from __future__ import annotations

import contextlib
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from ..errors import GGUFError, brief, printable
from ..quant.matmuls import EXACT
from ..storage import results
from ..storage.atomic import remove_dead_partials, replacing, write_whole
from ..storage.fingerprints import fingerprint
from ..storage.inputs import InputFiles
from ..storage.locks import locked
from .bulk import ShardEntry
from .prompts.prompt import Prompt, group_by_text

logger = logging.getLogger("lazygguf")

FORMAT, FORMAT_VERSION = "lazygguf.shards", 1
SETTINGS, INDEX = "settings.json", "index.jsonl"
_LOCK = ".lazygguf.lock"

_SHARD = re.compile(r"shard-[0-9a-f]{16}\.safetensors")
_UNRECORDED_DEFAULTS = {"matmul": EXACT, "pad_to": None, "mask": True}
_ANOTHER_FOLDER = "Choose another --output-dir."


class ShardSlot(NamedTuple):
    """Where a result is: the shard's file name, and the entry's number in it."""

    shard: str
    number: int


class OutputFolder:
    """A `bulk.Writer` that stores each shard at once, and takes up what earlier runs have left.

    `output_folder` makes one, and holds the folder's lock.

    finished: where the result of each stored prompt is.
    failed: the prompts that an earlier run had to leave out.
    """

    def __init__(self, path: str, prompts: Sequence[Prompt], settings: dict[str, Any]) -> None:
        self.path, self.settings = Path(path), {FORMAT: FORMAT_VERSION, **settings}
        self._prompts, self._by_text = prompts, group_by_text(prompts)
        self.finished: dict[str, ShardSlot] = {}
        self.failed: set[str] = set()
        shards = sorted(file.name for file in self.path.iterdir() if _SHARD.fullmatch(file.name))
        self._check_settings(shards)
        remove_dead_partials(self.path)
        for name in tqdm(shards, "Checking", unit="shard", disable=None, delay=1):
            self._read_shard(name)
        self._rewrite_index()

    def _check_settings(self, shards: Sequence[str]) -> None:
        """Refuse a folder that was made with other settings, or by another program."""
        if (stored := stored_settings(self.path)) is None:
            if shards or (self.path / INDEX).exists():
                found = f"it has {shards[0] if shards else INDEX}, but no {SETTINGS}"
                raise GGUFError(self.path, found, _ANOTHER_FOLDER)
            return
        if differences := list(differences_of(stored, self.settings)):
            found = f"it was made with other settings ({'; '.join(differences)})"
            raise GGUFError(self.path, found, "Give the same again, or another --output-dir.")

    def _read_shard(self, name: str) -> None:
        """Record which prompts a stored shard has, or remove it if it is damaged."""
        if (done := _checked_entries(self.path / name)) is not None:
            self._record(name, done)
            return
        path = printable(str(self.path / name))
        logger.warning("lazygguf: %s is damaged, and is replaced.", path)
        (self.path / name).unlink()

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
        record["checksum"] = fingerprint([records, tensors])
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


def _checked_entries(shard: Path) -> list[tuple[str, bool]] | None:
    """Return each prompt of a shard and whether it has a result, or None if the shard is damaged.

    A shard of version 0.1.0 has no checksum, so only its header and its length are checked.
    """
    try:
        with safe_open(shard, "pt") as file:
            record = results.record_of(file, FORMAT)
            if "checksum" in record:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                if record["checksum"] != fingerprint([record["entries"], tensors]):
                    return None
            return [(entry["prompt"], entry["result"] is not None) for entry in record["entries"]]
    except (SafetensorError, ValueError, KeyError, TypeError):
        return None


def stored_settings(folder: Path) -> dict[str, Any] | None:
    """Return what a folder was made with, or None if it has no settings yet."""
    if not (folder / SETTINGS).exists():
        return None
    try:
        stored: dict[str, Any] = json.loads((folder / SETTINGS).read_bytes())
        version = stored[FORMAT]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        found = f"its {SETTINGS} is damaged, or is another program's"
        raise GGUFError(folder, found, _ANOTHER_FOLDER) from error
    if version != FORMAT_VERSION:
        found = f"it is of format version {brief(version)}"
        raise GGUFError(folder, found, "Update lazygguf, or choose another --output-dir.")
    # Version 0.1.0 read every prompt with ComfyUI's syntax, and did not record that.
    return {"syntax": "comfyui"} | stored if "comfyui" in stored else stored


@contextlib.contextmanager
def output_folder(
    path: str, prompts: Sequence[Prompt], settings: dict[str, Any], inputs: InputFiles
) -> Iterator[OutputFolder]:
    """Yield the writer of a folder, which no other run can use until the block ends."""
    folder = Path(path)
    if folder.exists() and not folder.is_dir():
        raise GGUFError(path, "this is not a folder", _ANOTHER_FOLDER)
    inputs.refuse_to_replace(folder / INDEX)
    if (folder / INDEX).is_symlink():
        found = f"its {INDEX} is a link, and the file behind that would be replaced"
        raise GGUFError(path, found, "Remove the link.")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / _LOCK))
        except filelock.Timeout as error:
            remedy = "Wait until that has ended, or choose another --output-dir."
            raise GGUFError(path, "another run is writing to this folder", remedy) from error
        except NotImplementedError as error:
            raise GGUFError(path, "its file system has no locks", _ANOTHER_FOLDER) from error
        yield OutputFolder(path, prompts, settings)


def differences_of(stored: dict[str, Any], wanted: dict[str, Any]) -> Iterator[str]:
    """Describe each setting that differs.

    A model is known by its contents, so it may be renamed.
    """
    if ("comfyui" in stored) != ("comfyui" in wanted):
        yield "with --type" if "comfyui" in stored else "without --type"
        return
    stored, wanted = (_UNRECORDED_DEFAULTS | settings for settings in (stored, wanted))
    for key, value in wanted.items():
        if key == "files" and stored.get(key) != value:
            yield f"other files than these, the first named {brief(stored.get('model'))}"
        elif key not in ("files", "model") and stored.get(key) != value:
            yield f"{key} {brief(json.dumps(stored.get(key)))}, not {json.dumps(value)}"
