"""A cache for things that must be built only once, whichever threads ask for them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """A decorator like `functools.cache`, with which a second thread waits for the first.

    With `functools.cache` both would compute, and one result would be dropped while in use.
    Compiled code and codebooks are used by their addresses, so that would be a crash.
    """

    def __init__(self, build: Callable[..., T]) -> None:
        self.build = build
        self.results: dict[tuple[Hashable, ...], T] = {}
        self._lock = threading.RLock()

    def __call__(self, *arguments: Hashable) -> T:
        try:
            return self.results[arguments]
        except KeyError:
            pass
        with self._lock:
            if arguments not in self.results:
                self.results[arguments] = self.build(*arguments)
        return self.results[arguments]
