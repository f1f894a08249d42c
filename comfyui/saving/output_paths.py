"""Where the save nodes write: the name that a prefix gives, and whether a file is still there."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

import folder_paths

from ...errors import GGUFError, brief, is_out_of_memory
from ..ui import folders, runs

# What Windows cannot hold is refused everywhere, since these files and workflows are passed on.
_NOT_IN_A_NAME = re.compile(r'[<>:"|?*\x00-\x1f]')
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\.|$)", re.IGNORECASE)
_LONGEST_NAME, _NUMBER = 255, "_00001_.gguf"

_INSIDE = "Give a name inside the output folder, such as gguf/model."


def _fault_of(name: str) -> str | None:
    """Return why Windows cannot hold a file or a folder of this name."""
    if found := _NOT_IN_A_NAME.search(name):
        return f"Windows allows no {brief(found[0])} in a name"
    if found := _DEVICE.match(name):
        return f"Windows keeps the name {found[1]} for a device"
    if name.endswith((".", " ")):
        return "Windows allows no folder whose name ends in a dot or a space"
    if len(name.encode(errors="replace")) > _LONGEST_NAME:
        return f"it gives a name of over {_LONGEST_NAME} bytes"
    return None


def _refusal(prefix: str, found: str, remedy: str) -> GGUFError:
    return GGUFError("filename_prefix", f"{brief(prefix)} cannot be used: {found}", remedy)


def checked_stem(prefix: str, label: str) -> str:
    """Return a file's name within the output folder, up to its number, or refuse the prefix."""
    output = folder_paths.get_output_directory()
    whole = os.path.join(output, f"{prefix}_{label}".replace("\\", "/"))
    if (stem := folders.name_within(output, whole)) is None:
        raise _refusal(prefix, "it leads out of the output folder", _INSIDE)
    if "%date:" in stem:
        remedy = "Use %year%, %month% and %day%, which work everywhere."
        raise _refusal(prefix, "%date:...% is filled in only if it is typed in the editor", remedy)
    # Windows' own rules for paths would drop the dots and spaces at a folder's end.
    typed = [] if os.path.isabs(prefix) else re.split(r"[/\\]", prefix)[:-1]
    for name in (*PurePath(stem + _NUMBER).parts, *typed):
        if name not in (".", "..") and (fault := _fault_of(name)):
            raise _refusal(prefix, fault, "Change that part of it.")
    return stem


def next_path(prefix: str, label: str) -> str:
    """Return the next free path, numbered as the stock save nodes do.

    A name is also taken if any loader lists it, as after the user has moved an earlier file.
    """
    output, stem = folder_paths.get_output_directory(), checked_stem(prefix, label)
    try:
        with naming_failed_write(os.path.join(output, stem)):
            folder, start, first, *_ = folder_paths.get_save_image_path(stem, output)
    except Exception as error:
        if type(error) is not Exception:  # ComfyUI has no narrower class for this.
            raise
        raise _refusal(prefix, "a link leads out of the output folder", _INSIDE) from error
    taken = {os.path.basename(name).lower() for name in folders.names_anywhere()}
    names = (f"{start}_{number:05}_.gguf" for number in itertools.count(first))
    return os.path.join(folder, next(name for name in names if name.lower() not in taken))


@contextlib.contextmanager
def naming_failed_write(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_out_of_memory(error):
            raise
        found = f"it could not be written ({error.strerror or error})"
        remedy = "Check that its folder can be written to and has room, or change filename_prefix."
        raise GGUFError(path, found, remedy) from error


# By node id: the files of its last run, and how often such files have gone.
_last_files: dict[str | None, list[str]] = {}
_losses: Counter[str | None] = Counter()


def remember(paths: list[str]) -> None:
    _last_files[runs.node_id()] = paths


def losses() -> int:
    """Count how often the asking node's files were moved or deleted, for `IS_CHANGED`.

    The node then saves again, where ComfyUI would repeat its report of a file that is gone.
    """
    runs.follow()
    node_id = runs.node_id()
    if not all(map(os.path.exists, _last_files.get(node_id, []))):
        del _last_files[node_id]
        _losses[node_id] += 1
    return _losses[node_id]
