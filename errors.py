"""The errors that the pack raises: about a user's files or choices, and for a lack of memory."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator

# The same as in pyproject.toml. An installed package lacks that file, and a plain folder has no
# metadata of its own.
VERSION = "0.2.0"

StrPath = str | os.PathLike[str]

# The first is only for a file that shows signs of a bad download. A file whose header is in order
# was published as it is, and would be the same the next time.
DOWNLOAD_AGAIN = "Download the file again."
ANOTHER_CONVERSION = "The file was made this way, so use another conversion of the model."

# ComfyUI names a pack's modules by their whole path, which it would print before each message.
# `web/messages.js` knows our errors by this name.
_MODULE = "lazygguf.errors"

# The `extra` of a warning that is logged once and holds until a restart. The editor keeps it.
SAID_ONCE = {"is_said_once": True}


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def brief(value: object, limit: int = 120) -> str:
    """Make a value from a file safe and short enough to stand in a message."""
    text = str(value)
    return printable(text if len(text) <= limit else text[:limit] + "...")


def some(names: Iterable[str], limit: int = 3) -> str:
    """List the first few names, and count the rest."""
    names = list(names)
    shown = ", ".join(brief(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


class GGUFError(ValueError):
    """A refusal that names the file, what was found and what to do.

    The editor shows only the first lines of an error, so `details` and the path come last.
    """

    __module__ = _MODULE

    def __init__(
        self, path: StrPath, found: str, remedy: str = ANOTHER_CONVERSION, details: str = ""
    ) -> None:
        super().__init__(path, found, remedy, details)
        self.path, self.found, self.remedy, self.details = os.fspath(path), found, remedy, details

    def __str__(self) -> str:
        name = os.path.basename(self.path) or self.path
        path = "" if name == self.path else f" Path: {self.path}"
        return printable(f"{name}: {self.explanation}{path}")

    @property
    def explanation(self) -> str:
        details = f" Details: {self.details}." if self.details else ""
        return f"{self.found}. {self.remedy}{details}"


class OutOfMemory(MemoryError):
    """A lack of memory while a file is loaded.

    This is no `GGUFError`, because code that passes over a faulty file must not pass over it.
    """

    __module__ = _MODULE

    def __init__(self, path: StrPath, cause: BaseException) -> None:
        super().__init__(path, cause)
        self.path, self.cause = os.fspath(path), cause

    def __str__(self) -> str:
        return printable(
            f"Out of memory while loading {self.path} ({brief(str(self.cause) or 'MemoryError')}). "
            "This says nothing about the file. Close other programs, or enlarge the page file "
            "(Windows) or the swap space, and try again."
        )


# Windows' ERROR_NOT_ENOUGH_MEMORY, OUTOFMEMORY, NO_SYSTEM_RESOURCES and COMMITMENT_LIMIT.
_WINDOWS_CODES = (8, 14, 1450, 1455)

# torch's allocators, C++ and safetensors say it only in words. The last is error 1455 in Rust.
_PHRASES = (
    "DefaultCPUAllocator",
    "out of memory",
    "Cannot allocate memory",
    "bad_alloc",
    "bad allocation",
    "(os error 1455)",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether RAM, a GPU's memory or Windows' commit limit (RAM plus page file) ran out."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) in _WINDOWS_CODES
    return isinstance(error, RuntimeError | OSError) and any(p in str(error) for p in _PHRASES)


@contextlib.contextmanager
def naming_lack_of_memory(path: StrPath) -> Iterator[None]:
    """Turn a lack of memory within the block into an `OutOfMemory` that names the file.

    Put this inside any handler that would blame the file for a RuntimeError or an OSError.
    """
    try:
        yield
    except Exception as error:
        # ComfyUI knows a full GPU by torch's own type, and then unloads its models.
        named = isinstance(error, OutOfMemory) or type(error).__name__ == "OutOfMemoryError"
        if is_out_of_memory(error) and not named:
            raise OutOfMemory(path, error) from error
        raise
