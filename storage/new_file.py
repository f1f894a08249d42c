"""The one rule for a file that the user names, which appears whole or not at all.

An input is never replaced, and another file only if the user says so. If a source changes
meanwhile, nothing is written.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import GGUFError, StrPath, brief
from .atomic import is_stream, replacing
from .inputs import InputFiles
from .sizes import size_text

# Given an existing file's path, whether it may be replaced without --force.
MayReplace = Callable[[str], bool]

_SHARING_VIOLATION = 32


def _is_in_use(path: str) -> bool:
    """Tell whether Windows would refuse to replace the file, because a program has it open.

    It then refuses to rename it too. A rename to its own name changes nothing on any system.
    """
    target = os.path.realpath(path)
    try:
        os.rename(target, target)
    except OSError as error:
        return getattr(error, "winerror", None) == _SHARING_VIOLATION
    return False


def refuse_to_replace(
    path: str, inputs: InputFiles, force: bool, may_replace: MayReplace | None = None
) -> None:
    """Refuse an output that may not be replaced, or that cannot be because it is in use."""
    _require_consent(path, inputs, force, may_replace)
    if os.path.isfile(path) and _is_in_use(path):
        remedy = "Close that program or free its models, or choose another name."
        raise GGUFError(path, "another program has this file open", remedy)


def _require_consent(
    path: str, inputs: InputFiles, force: bool, may_replace: MayReplace | None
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


def _keep_beside(partial: Path, path: str) -> GGUFError:
    """Give a finished file a name of its own, and return the error that says so."""
    name = Path(path)
    kept = partial.rename(partial.with_name(f"{name.stem}.{secrets.token_hex(4)}{name.suffix}"))
    found = f"another program has opened this file, so the new one is in {brief(kept, 300)}"
    return GGUFError(path, found, "Close that program, and rename the new file.")


def require_room(path: StrPath, folder: Path, nbytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < nbytes:
        found = f"it needs {size_text(nbytes)}, and the disk has {size_text(free)} free"
        raise GGUFError(path, found, "Free some space, or write to another disk.")


@contextlib.contextmanager
def new_file(
    path: str, nbytes: int, inputs: InputFiles, force: bool, may_replace: MayReplace | None = None
) -> Iterator[Path]:
    """Yield a temporary path with room for `nbytes`. It becomes `path` if the block completes."""
    refuse_to_replace(path, inputs, force, may_replace)
    with replacing(path) as partial:
        require_room(path, partial.parent, nbytes)
        try:
            yield partial
        except GGUFError:
            inputs.require_unchanged()  # A file that is being written looks damaged.
            raise
        inputs.require_unchanged()
        _require_consent(path, inputs, force, may_replace)  # It may have appeared meanwhile.
        if os.path.isfile(path) and _is_in_use(path):
            raise _keep_beside(partial, path)
