"""A folder of results, one file for each key, that several processes can share without a lock.

A file appears whole or not at all, and any other process may remove it at any time.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import GGUFError, is_out_of_memory
from . import results
from .atomic import remove_dead_partials, write_whole
from .fingerprints import fingerprint

FORMAT, FORMAT_VERSION = "lazygguf.cache", 1
DEFAULT_LIMIT = 10 * 10**9

# Nothing else in the folder is counted or removed, but for what a killed writer has left.
_ENTRY = re.compile(r"[0-9a-f]{64}\.safetensors")
_SETTINGS = "lazygguf-cache.json"


def checksum(key: str, result: Any) -> str:
    """Hash a result with its key, so that an entry under another name counts as damaged."""
    return fingerprint([key, result])


class CacheEntry(NamedTuple):
    last_used: int
    size: int
    path: str


@functools.lru_cache(maxsize=100_000)
def _is_ours(path: str, size: int) -> bool:
    """Tell an entry, be it damaged, from another program's whole file that is named as one.

    Other programs name files by their SHA-256 too, and the folder is the user's choice.
    """
    try:
        with safe_open(path, "pt") as file:
            return FORMAT in (file.metadata() or {})
    except SafetensorError:
        return True


def _only_ours(entries: Iterable[CacheEntry]) -> Iterator[CacheEntry]:
    for entry in entries:
        with contextlib.suppress(OSError):
            if _is_ours(entry.path, entry.size):
                yield entry


def _remove(entries: Iterable[CacheEntry]) -> None:
    for entry in _only_ours(entries):
        with contextlib.suppress(OSError):
            os.remove(entry.path)


@dataclass(frozen=True)
class EncodingCache:
    """A folder of cached results.

    chosen_limit: the bytes that they may take together, which `trim` stores in the folder. None is
        for a user who left the default, and so must not undo another's larger choice.
    """

    folder: Path
    chosen_limit: int | None = None

    def _stored_limit(self) -> int | None:
        path = self.folder / _SETTINGS
        try:
            return int(json.loads(path.read_bytes())["limit"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            found = "the cache's size limit cannot be read from it"
            raise GGUFError(path, found, "Delete it, and set the size again.") from error

    @property
    def limit(self) -> int:
        if self.chosen_limit is not None:
            return self.chosen_limit
        return max(DEFAULT_LIMIT, self._stored_limit() or 0)

    def _store_limit(self) -> None:
        with contextlib.suppress(GGUFError):  # A damaged file is replaced.
            if self._stored_limit() == self.chosen_limit:
                return
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = {FORMAT: FORMAT_VERSION, "limit": self.chosen_limit}
        write_whole(self.folder / _SETTINGS, json.dumps(settings).encode() + b"\n")

    @property
    def digest_folder(self) -> Path:
        """Return the folder in which `fingerprints.file_digest` caches digests."""
        return self.folder / "files"

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    def holds(self, key: str) -> bool:
        return self._path(key).is_file()

    def get(self, key: str, device: torch.device) -> Any:
        """Read an entry, or return None if it is absent, damaged or of another format version."""
        path = self._path(key)
        try:
            with safe_open(path, "pt") as file:
                record = results.record_of(file, FORMAT)
                if record["version"] != FORMAT_VERSION:
                    return None
                # Copies, because Windows cannot remove a file while it is mapped.
                result = results.unflatten(
                    record["result"], lambda name: file.get_tensor(name).to(device, copy=True)
                )
            if record["checksum"] != checksum(key, result):
                return None
        except Exception as error:  # Damage can take any form.
            if is_out_of_memory(error):
                raise
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # Few file systems keep the time of the last read.
        return result

    def put(self, key: str, result: Any) -> int:
        """Store a result and return its size, or 0 if that is more than the limit.

        No other entry is removed, so call `trim` afterwards.
        """
        tensors: dict[str, Tensor] = {}
        record = {"version": FORMAT_VERSION, "result": results.flatten(result, tensors)}
        contents = results.as_file(tensors, FORMAT, record | {"checksum": checksum(key, result)})
        if len(contents) > self.limit:
            return 0
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self._path(key), contents)
        return len(contents)

    def _listed(self) -> list[CacheEntry]:
        """Return the files that are named as entries, the most recently used first."""
        entries = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as files:
            for file in (file for file in files if _ENTRY.fullmatch(file.name)):
                with contextlib.suppress(OSError):
                    stat = file.stat()
                    entries.append(CacheEntry(stat.st_mtime_ns, stat.st_size, file.path))
        return sorted(entries, reverse=True)

    def entries(self) -> list[CacheEntry]:
        return list(_only_ours(self._listed()))

    def trim(self) -> None:
        """Remove the least recently used entries, until the others are within the limit."""
        if self.chosen_limit is not None:
            self._store_limit()
        remove_dead_partials(self.folder)
        total, limit = 0, self.limit
        for entry in self._listed():  # It runs after each miss, so it opens only what it removes.
            total += entry.size
            if total > limit:
                _remove([entry])

    def empty(self) -> None:
        """Remove every entry. The limit and the digests of model files stay."""
        remove_dead_partials(self.folder)
        _remove(self._listed())
