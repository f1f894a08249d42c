"""The one error that the pack raises about a user's files or choices."""

from __future__ import annotations

import os
from collections.abc import Iterable

StrPath = str | os.PathLike[str]

DOWNLOAD_AGAIN = "Download the file again."


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def brief(value: object, limit: int = 120) -> str:
    """A value from a file, made safe and short enough to stand in a message."""
    text = str(value)
    return printable(text if len(text) <= limit else text[:limit] + "...")


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names and a count of the rest."""
    names = list(names)
    shown = ", ".join(brief(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


class GGUFError(ValueError):
    """Names the file, what was found and what to do."""

    def __init__(self, path: StrPath, found: str, remedy: str = DOWNLOAD_AGAIN) -> None:
        super().__init__(path, found, remedy)
        self.path, self.found, self.remedy = os.fspath(path), found, remedy

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.found}. {self.remedy}")
