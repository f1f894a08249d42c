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

from ..errors import StrPath
from .locks import locked

# A process that is killed leaves a file of such a name behind. While it lives, it holds the lock
# file of the same stem.
_PARTIAL_FILES = ".lazygguf-*.partial"

# What filelock raises: its `Timeout`, or that the file system has no locks.
_NOT_LOCKED = (OSError, NotImplementedError)


def _mode_of(path: StrPath) -> int | None:
    """Return a file's mode, or None if it is absent.

    This takes one look, since another process may remove the file between two.
    """
    try:
        return os.stat(path).st_mode
    except OSError:
        return None


def is_stream(path: StrPath) -> bool:
    """Tell whether the path is a FIFO or a device that stores nothing, such as /dev/null."""
    mode = _mode_of(path)
    return mode is not None and (stat.S_ISFIFO(mode) or stat.S_ISCHR(mode))


def remove_dead_partials(folder: Path) -> None:
    """Remove the partial files in a folder that no living process is writing."""
    with contextlib.suppress(OSError):  # A folder may take files, and not be listed.
        for partial in list(folder.glob(_PARTIAL_FILES)):
            with contextlib.suppress(*_NOT_LOCKED), locked(partial.with_suffix(".lock")):
                partial.unlink()


@contextlib.contextmanager
def _partial_in(folder: Path, mode: int = 0o666) -> Iterator[Path]:
    # Not by `tempfile`, whose files only their owner can read.
    partial = folder / _PARTIAL_FILES.replace("*", secrets.token_hex(8))
    folder.stat()  # filelock would make a folder that is gone.
    with contextlib.ExitStack() as stack:
        # Where no lock can be had, no other process can get one to remove the file either.
        with contextlib.suppress(*_NOT_LOCKED):
            stack.enter_context(locked(partial.with_suffix(".lock")))
        stack.callback(partial.unlink, missing_ok=True)
        partial.touch(mode)
        yield partial


@contextlib.contextmanager
def _copied_into(device: StrPath) -> Iterator[Path]:
    folder = Path(tempfile.gettempdir())
    remove_dead_partials(folder)
    with _partial_in(folder, 0o600) as partial:  # Other users share that folder.
        yield partial
        with partial.open("rb") as source, open(device, "wb") as output:
            shutil.copyfileobj(source, output)


@contextlib.contextmanager
def _renamed_to(target: Path) -> Iterator[Path]:
    with _partial_in(target.parent) as partial:
        mode = _mode_of(target)
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        if mode is not None:
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                partial.chmod(mode & 0o777)
        os.replace(partial, target)


def replacing(path: StrPath) -> contextlib.AbstractContextManager[Path]:
    """Yield a temporary path whose contents go to `path` only if the block completes.

    As with a shell's `>`, a link is followed, a FIFO is written to and a file keeps its mode.
    `new_file.py` decides whether a file that the user names may be replaced.
    """
    mode = _mode_of(path)
    if mode is not None and not stat.S_ISREG(mode):
        return _copied_into(path)
    target = Path(os.path.realpath(path))
    remove_dead_partials(target.parent)
    return _renamed_to(target)


def write_whole(path: StrPath, contents: bytes) -> None:
    """Write a file that lazygguf names itself. Whatever goes wrong is an `OSError`.

    Such a folder has many files, so the caller runs `remove_dead_partials` once for many writes.
    """
    try:
        with _renamed_to(Path(path)) as partial:
            partial.write_bytes(contents)
    except OSError as error:  # A failed write names no file, and a failed open the partial one.
        error.filename = os.fspath(path)
        raise
