"""A folder of results, one file for each key, that several processes can share without a lock.

A file appears whole or not at all, and any other process may remove it at any time.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import is_out_of_memory
from . import results
from .atomic import PARTIAL_FILES, write_whole
from .fingerprints import fingerprint

FORMAT, FORMAT_VERSION = "lazygguf.cache", 1
DEFAULT_LIMIT = 10 * 10**9

# Nothing else in the folder is counted or removed, but for what a killed writer has left.
_ENTRY = re.compile(r"[0-9a-f]{64}\.safetensors")
_ABANDONED_AFTER_SECONDS = 3600


def checksum(key: str, result: Any) -> str:
    """Hash a result with its key, so that an entry under another name counts as damaged."""
    return fingerprint([key, result])


@dataclass(frozen=True)
class EncodingCache:
    """A folder of cached results, and the bytes that they may take together."""

    folder: Path
    limit: int = DEFAULT_LIMIT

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

    def trim(self) -> None:
        """Remove the least recently used entries, until the others are within the limit."""
        entries = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as files:
            for file in files:
                with contextlib.suppress(OSError):
                    stat = file.stat()
                    is_old = time.time() - stat.st_mtime > _ABANDONED_AFTER_SECONDS
                    if _ENTRY.fullmatch(file.name):
                        entries.append((stat.st_mtime_ns, stat.st_size, file.path))
                    elif is_old and fnmatch.fnmatch(file.name, PARTIAL_FILES):
                        os.remove(file.path)
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit:
                with contextlib.suppress(OSError):
                    os.remove(path)
