"""A training set's folder, in which each caption file is one prompt."""

from __future__ import annotations

import logging
import os
from collections import deque
from pathlib import Path

from ...errors import GGUFError, printable, some
from .prompt import Prompt, is_file_name, read_text

logger = logging.getLogger("lazygguf")

_CAPTIONS = {".txt", ".caption"}


def _warn_of(folder: str, left_out: list[Path], why: str) -> None:
    if left_out:
        names = some(map(Path.as_posix, left_out))
        logger.warning("lazygguf: %s: left out, %s: %s.", printable(folder), why, names)


def _unreadable(name: Path, error: OSError) -> Prompt:
    return Prompt("", name.as_posix(), f"it cannot be read ({error.strerror})")


def _walk(folder: str) -> tuple[list[Path], list[Prompt]]:
    """Return the names of all files below a folder, and a problem for each part that is closed.

    Links are followed, and each folder is read once, so no loop of them can trap the walk. Links
    wait until last, so that a caption is known by its own place if it has one.
    """
    root = Path(os.path.realpath(folder))
    seen, waiting = set(root.parents), deque([Path()])
    names, problems, repeated = [], [], []
    while waiting:
        inner = waiting.popleft()
        if (real := Path(os.path.realpath(root / inner))) in seen:
            repeated.append(inner)
            continue
        seen.add(real)
        try:
            paths = sorted(path for path in real.iterdir() if not path.name.startswith("."))
        except OSError as error:
            problems.append(_unreadable(inner, error))
            continue
        for path in paths:
            name = inner / path.name
            if not os.path.isdir(path):
                names.append(name)
            elif Path(os.path.realpath(path)) == path:  # Windows' junctions are links too.
                waiting.appendleft(name)
            else:
                waiting.append(name)
    _warn_of(folder, repeated, "as links to a folder that is read already or lies above")
    return sorted(names, key=Path.as_posix), problems


def _caption(folder: str, name: Path) -> Prompt:
    try:
        return Prompt(read_text(Path(folder, name)).strip(), name.as_posix())
    except GGUFError as error:
        return Prompt("", name.as_posix(), error.found)
    except OSError as error:
        return _unreadable(name, error)


def _spellings(media: Path) -> set[str]:
    """Return the stems that a picture's caption may have: `cat` and `cat.png`, in any case."""
    return {str(media).lower(), str(media.with_suffix("")).lower()}


def _stem(caption: Path) -> str:
    return str(caption.with_suffix("")).lower()


def read_captions(folder: str) -> list[Prompt]:
    """Read each caption file of a folder as one prompt.

    If the folder has images, only a file that is named like one is a caption.
    """
    names, problems = _walk(folder)
    captions = [name for name in names if name.suffix.lower() in _CAPTIONS]
    media = [name for name in names if is_file_name(name.name)]
    # Such a link may have been a whole subfolder, on a disk that is not there.
    for name in sorted(set(names) - {*captions, *media}):
        if not os.path.exists(Path(folder, name)):
            problems.append(Prompt("", name.as_posix(), "this link leads nowhere"))
    if media:
        wanted, present = set().union(*map(_spellings, media)), set(map(_stem, captions))
        _warn_of(folder, [name for name in captions if _stem(name) not in wanted], "with no image")
        _warn_of(folder, [m for m in media if not _spellings(m) & present], "with no caption")
        captions = [name for name in captions if _stem(name) in wanted]
    return [*(_caption(folder, name) for name in captions), *problems]
