"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import GGUFError, StrPath

# A process that is killed leaves a file of such a name behind.
PARTIAL_FILES = ".lazygguf-*.partial"


def _mode_of(path: StrPath) -> int | None:
    """Return a file's mode, or None if it is absent.

    This takes one look, since another process may remove the file between two.
    """
    try:
        return os.stat(path).st_mode
    except OSError:
        return None


def is_stream(path: StrPath) -> bool:
    """Tell whether the path is a FIFO or a device, such as /dev/stdout."""
    mode = _mode_of(path)
    return mode is not None and not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


@contextlib.contextmanager
def _copied_into(stream: StrPath) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="lazygguf-") as folder:
        partial = Path(folder, "partial")
        yield partial
        with partial.open("rb") as source, open(stream, "wb") as output:
            shutil.copyfileobj(source, output)


@contextlib.contextmanager
def _renamed_to(target: Path) -> Iterator[Path]:
    # Not by `tempfile`, whose files and folders only their owner can read.
    partial = target.with_name(PARTIAL_FILES.replace("*", secrets.token_hex(8)))
    try:
        partial.touch()
        mode = _mode_of(target) or partial.stat().st_mode
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        # safetensors puts a private file in its place. Some file systems have no permissions.
        with contextlib.suppress(OSError):
            partial.chmod(mode & 0o777)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def replacing(path: StrPath) -> contextlib.AbstractContextManager[Path]:
    """Yield a temporary path whose contents go to `path` only if the block completes.

    As with a shell's `>`, a link is followed, a FIFO is written to and a file keeps its mode.
    """
    if is_stream(path):
        return _copied_into(path)
    target = Path(os.path.realpath(path))
    if target.is_dir() or not target.parent.is_dir():
        raise GGUFError(path, "this is not a file name in an existing folder", "Choose another -o.")
    return _renamed_to(target)


def write_whole(path: StrPath, contents: bytes) -> None:
    """Write a file that lazygguf names itself. Whatever goes wrong is an `OSError`."""
    try:
        with _renamed_to(Path(path)) as partial:
            partial.write_bytes(contents)
    except OSError as error:  # A failed write names no file, and a failed open the partial one.
        error.filename = os.fspath(path)
        raise
