"""An output file that appears whole or not at all, and replaces another only if told to."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import GGUFError
from .atomic import replacing
from .sizes import size_text


def refuse_to_replace(path: str, inputs: Iterable[str], force: bool) -> None:
    """Refuse an output that is one of the inputs, or that exists and is not forced."""
    if os.path.exists(path) and any(os.path.samefile(path, other) for other in inputs):
        raise GGUFError(
            path, "the output would replace a file that is read", "Choose another name."
        )
    if os.path.lexists(path) and not force:
        raise GGUFError(path, "this file exists", "Choose another name, or give --force.")


@contextlib.contextmanager
def new_file(path: str, nbytes: int, inputs: Iterable[str], force: bool) -> Iterator[Path]:
    """Yield a temporary path with room for `nbytes`. It becomes `path` if the block completes."""
    refuse_to_replace(path, inputs, force)
    with replacing(path) as partial:
        if (free := shutil.disk_usage(partial.parent).free) < nbytes:
            found = f"it needs {size_text(nbytes)}, and the disk has {size_text(free)} free"
            raise GGUFError(path, found, "Free some space, or write to another disk.")
        yield partial
        refuse_to_replace(path, (), force)  # It may have appeared meanwhile.
