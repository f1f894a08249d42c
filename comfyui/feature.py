"""A feature of ours, what it needs of ComfyUI, and the check that this ComfyUI has that.

`host.py` lists the features. This module imports none of ComfyUI's code until a check runs.
"""

from __future__ import annotations

import importlib.util
import inspect
import logging
import pkgutil
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import comfyui_version

from ..errors import SAID_ONCE, VERSION, GGUFError, brief, is_out_of_memory

logger = logging.getLogger("lazygguf")

T = TypeVar("T")
Release = tuple[int, ...]

OLDEST: Release = (0, 8, 0)
TESTED: Release = (0, 33, 0)
RUNNING: Release = tuple(map(int, re.findall(r"\d+", comfyui_version.__version__)[:3]))

# One lock for all, because one feature's check may use another.
_checking = threading.RLock()


def release_text(release: Release) -> str:
    return ".".join(map(str, release))


def both_versions() -> str:
    running, tested = release_text(RUNNING), release_text(TESTED)
    return f"This is ComfyUI {running}, and lazygguf {VERSION} was tested with {tested}"


def error_summary(error: Exception) -> str:
    return f"{type(error).__name__}: {brief(error, 300)}"


def may_be_a_change(error: Exception) -> bool:
    """Say whether a change in ComfyUI may be the cause, and not a file, memory or a cancel."""
    is_cancel = type(error).__name__ == "InterruptProcessingException"
    return not (is_cancel or isinstance(error, GGUFError) or is_out_of_memory(error))


class Names(NamedTuple):
    """What a module must have: `name`, `Class.method`, or `function(keyword, keyword)`."""

    module: str
    names: Sequence[str]
    since: Release = OLDEST

    def fault(self) -> str | None:
        for entry in self.names:
            name, *keywords = re.findall(r"[\w.]+", entry)
            try:
                found = pkgutil.resolve_name(f"{self.module}:{name}")
            except (ImportError, AttributeError):
                return f"{self.module} has no {name}"
            try:
                if keywords:
                    inspect.signature(found).bind_partial(**dict.fromkeys(keywords))
            except TypeError:
                return f"{self.module}.{name} does not take {', '.join(keywords)}"
        return None


class Words(NamedTuple):
    """What a module's source must mention. This is for attributes that it sets as it runs."""

    module: str
    words: Sequence[str]
    since: Release = OLDEST

    def fault(self) -> str | None:
        spec = importlib.util.find_spec(self.module)
        if spec is None or spec.origin is None:
            return f"there is no {self.module}"
        source = Path(spec.origin).read_text("utf-8")
        for word in self.words:
            # With the word first, the search is several times as fast as with `\b` before it.
            if not re.search(rf"{word}\b(?<!\w{word})", source):
                return f"{self.module} does not mention {word}"
        return None


@dataclass(eq=False)
class Feature:
    """Something that lazygguf does, and that a change in ComfyUI may break.

    plain_path: what happens without it, to follow "so". None if there is no such path, and its
        use must be refused.
    since: the first release that has what it needs. On an older one it is absent, and no fault.
    self_check: runs ComfyUI's code once its names are found, and returns what is wrong with it.
    """

    title: str
    needs: Sequence[Names | Words]
    plain_path: str | None = None
    since: Release = OLDEST
    self_check: Callable[[], str | None] | None = None
    _is_checked: bool = field(default=False, init=False)
    _is_in_check: bool = field(default=False, init=False)
    _fault: str | None = field(default=None, init=False)
    _was_said: bool = field(default=False, init=False)

    @property
    def is_expected(self) -> bool:
        return self.since <= RUNNING

    def _find_fault(self) -> str | None:
        try:
            faults = (need.fault() for need in self.needs if need.since <= RUNNING)
            return next(filter(None, faults), None) or (self.self_check and self.self_check())
        except Exception as error:
            if not isinstance(error, GGUFError) and not may_be_a_change(error):
                raise
            logger.debug("lazygguf: the check of %s failed", self.title, exc_info=True)
            return error.found if isinstance(error, GGUFError) else error_summary(error)

    def fault(self) -> str | None:
        """Return what keeps the feature from working. Only the first call checks."""
        if not self.is_expected:
            return f"it is older than {release_text(self.since)}"
        if not self._is_checked:
            self._check()
        return self._fault

    def _check(self) -> None:
        with _checking:
            if self._is_checked or self._is_in_check:  # A self-check uses its own feature.
                return
            self._is_in_check = True
            try:
                self._fault, self._is_checked = self._fault or self._find_fault(), True
            finally:
                self._is_in_check = False

    def works(self) -> bool:
        """Say whether to use the feature. The first no comes with a warning, if it is a fault."""
        fault = self.fault()
        if fault and self.is_expected and not self._was_said:
            self._was_said = True
            logger.warning(
                "lazygguf: ComfyUI has changed (%s), so %s. %s. Update lazygguf.",
                *(fault, self.plain_path, both_versions()),
                extra=SAID_ONCE,
            )
        return not fault

    def turn_off(self, fault: str) -> None:
        """Record a fault that showed only in use, and say so."""
        self._fault = self._fault or fault
        self.works()

    def attempt(self, function: Callable[..., T], *args: Any) -> T | None:
        """Call a function that uses the feature, or return None if that is off or fails now."""
        if not self.works():
            return None
        try:
            return function(*args)
        except Exception as error:
            if not may_be_a_change(error):
                raise
            logger.debug("lazygguf: %s failed", self.title, exc_info=True)
            self.turn_off(error_summary(error))
            return None

    def refusal(self, fault: str) -> GGUFError:
        remedy = "Update ComfyUI."
        if self.is_expected:
            remedy = f"Update lazygguf, or use ComfyUI {release_text(TESTED)}."
        found = f"{self.title} would not work right with this ComfyUI. {both_versions()}"
        return GGUFError("lazygguf", found, remedy, fault)

    def require(self) -> None:
        """Refuse to go on without the feature."""
        if fault := self.fault():
            raise self.refusal(fault)

    def state(self) -> str:
        """Describe the feature's state, for `lazygguf doctor`."""
        if not (fault := self.fault()):
            return "on"
        if not self.is_expected:
            return f"not before ComfyUI {release_text(self.since)}"
        return f"OFF, so {self.plain_path} ({fault})" if self.plain_path else f"REFUSED ({fault})"
