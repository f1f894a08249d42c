"""What CLIP Disk Cache (GGUF) shows about the encodes that have gone through it."""

from __future__ import annotations

from collections import Counter

from ...storage.sizes import size_text
from ..ui import runs

HIT, MISS, NOT_CACHED = "hit", "miss", "not cached"
_PLURALS = {HIT: "hits", MISS: "misses", NOT_CACHED: NOT_CACHED}


class CacheStatus:
    """The status of the cache node that is running. It counts the latest run with an encode."""

    def __init__(self, limit: int) -> None:
        self._set, self._limit = runs.status_setter(), limit
        self._prompt_id: str | None = None
        self._counts: Counter[str] = Counter()
        self._show("No encode yet")

    def _show(self, encodes: str) -> None:
        self._set(f"{encodes}\nLimit: {size_text(self._limit)}")

    def count(self, outcome: str) -> None:
        if self._prompt_id != (now := runs.prompt_id()):
            self._prompt_id, self._counts = now, Counter()
        self._counts[outcome] += 1
        if (total := self._counts.total()) == 1:
            self._show(f"Last encode: {outcome}")
        else:
            each = (f"{n} {kind if n == 1 else _PLURALS[kind]}" for kind, n in self._counts.items())
            self._show(f"Last {total} encodes: {', '.join(each)}")
