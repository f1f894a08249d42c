"""The one rule for a file that the user names, which appears whole or not at all.

An input is never replaced, and another file only if the user says so. If a source changes
meanwhile, nothing is written.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import GGUFError
from .atomic import is_stream, replacing
from .inputs import InputFiles
from .sizes import size_text

# Given an existing file's path, whether it may be replaced without --force.
MayReplace = Callable[[str], bool]


def refuse_to_replace(
    path: str, inputs: InputFiles, force: bool, may_replace: MayReplace | None = None
) -> None:
    """Refuse an output that is one of the inputs, or that exists and is not forced."""
    inputs.refuse_to_replace(path)
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        found = "this is not a file name in an existing folder"
        raise GGUFError(path, found, "Choose another name.")
    if force or not os.path.exists(path) or is_stream(path):
        return
    if may_replace is None or not may_replace(path):
        raise GGUFError(path, "this file exists", "Choose another name, or give --force.")


@contextlib.contextmanager
def new_file(
    path: str, nbytes: int, inputs: InputFiles, force: bool, may_replace: MayReplace | None = None
) -> Iterator[Path]:
    """Yield a temporary path with room for `nbytes`. It becomes `path` if the block completes."""
    refuse_to_replace(path, inputs, force, may_replace)
    with replacing(path) as partial:
        if (free := shutil.disk_usage(partial.parent).free) < nbytes:
            found = f"it needs {size_text(nbytes)}, and the disk has {size_text(free)} free"
            raise GGUFError(path, found, "Free some space, or write to another disk.")
        try:
            yield partial
        except GGUFError:
            inputs.require_unchanged()  # A file that is being written looks damaged.
            raise
        inputs.require_unchanged()
        refuse_to_replace(path, inputs, force, may_replace)  # It may have appeared meanwhile.
