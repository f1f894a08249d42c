"""The files that a run reads: none may be replaced, and its sources may not change."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..errors import GGUFError, StrPath
from .fingerprints import file_state


def _state(path: str) -> str | None:
    """Return a regular file's state. A pipe has none, because looking would use it up."""
    try:
        return file_state(path) if os.path.isfile(path) else None
    except OSError:
        return None


@dataclass(frozen=True)
class InputFiles:
    """The inputs of a run. Join two with `|`.

    states: the files that are read throughout the run, such as weights, as they were before it.
    read_once: the files that are read whole at its start, such as a config or prompts.
    """

    states: Mapping[str, str | None] = field(default_factory=dict)
    read_once: tuple[str, ...] = ()

    @classmethod
    def watching(cls, paths: Iterable[StrPath]) -> InputFiles:
        """Record the state of files. Call this before the first of their bytes is read."""
        return cls({os.fspath(path): _state(os.fspath(path)) for path in paths})

    @classmethod
    def named(cls, paths: Iterable[StrPath | None]) -> InputFiles:
        """List files that are read once. None stands for an option that was not given."""
        return cls(read_once=tuple(os.fspath(path) for path in paths if path))

    def __or__(self, other: InputFiles) -> InputFiles:
        return InputFiles({**other.states, **self.states}, self.read_once + other.read_once)

    @property
    def nbytes(self) -> int:
        """The size of the files that are read throughout."""
        return sum(os.path.getsize(path) for path, state in self.states.items() if state)

    def refuse_to_replace(self, path: StrPath) -> None:
        """Refuse an output that is one of these files, under any name or through any link."""
        if not os.path.isfile(path):
            return
        for other in (*self.states, *self.read_once):
            if os.path.exists(other) and os.path.samefile(path, other):
                found = "the output would replace a file that is read"
                raise GGUFError(path, found, "Choose another name.")

    def require_unchanged(self) -> None:
        for path, state in self.states.items():
            if _state(path) != state:
                found = "the file changed while it was read, so the result is not written"
                raise GGUFError(path, found, "Wait until nothing writes to it, and start again.")
