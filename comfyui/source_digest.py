"""Digests of source files. A version would not do, since most users run commits between two."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable
from pathlib import Path

_STARTED = time.time()


class SourceWasUpdated(Exception):
    """Raised with a file that is no longer what this process runs."""


def digest_of_sources(root: Path, paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for name, path in sorted((path.relative_to(root).as_posix(), path) for path in paths):
        if _STARTED < path.stat().st_mtime <= time.time():
            raise SourceWasUpdated(path)
        # git on Windows changes the line ends.
        digest.update(name.encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()
