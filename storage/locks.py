"""Locks between processes, which the system lifts when a process dies."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock file `path` for the block, or raise `filelock.Timeout` if another does.

    The file is removed afterwards, so that it litters no folder of the user's.
    """
    with contextlib.ExitStack() as stack:
        # Windows removes no file that is open. Elsewhere only the holder may remove it.
        if os.name == "nt":
            stack.callback(_remove, path)
        stack.enter_context(FileLock(path, timeout=0))
        if os.name != "nt":
            stack.callback(_remove, path)
        yield
