"""What a check reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import GGUFError

_COMPARE = (
    "`lazygguf verify` prints its SHA-256: if the download page has the same, the file was "
    "published so"
)


class Finding(NamedTuple):
    """One piece of damage in a file.

    is_certain: whether no real model can be like this. Otherwise it only looks wrong.
    """

    path: str
    text: str
    is_certain: bool

    def as_error(self) -> GGUFError:
        if self.is_certain:
            remedy = f"Download it again. {_COMPARE}, and you need another conversion."
            return GGUFError(self.path, f"the file is damaged or unfinished: {self.text}", remedy)
        remedy = f"If results look wrong, download it again. {_COMPARE}."
        return GGUFError(self.path, f"the file may be damaged or unfinished: {self.text}", remedy)


def not_finite(paths: Sequence[str], otherwise: str) -> GGUFError:
    """Return the error for an encoder whose output is NaN or infinite.

    `otherwise` is the remedy if its files are whole.
    """
    others = f" (with {', '.join(paths[1:])})" if paths[1:] else ""
    found = f"the text encoder{others} gave values that are NaN or infinite"
    return GGUFError(paths[0], found, f"Check for damage with `lazygguf verify`. {otherwise}")
