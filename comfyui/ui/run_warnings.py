"""The warnings of each run, for callers without an editor."""

from __future__ import annotations

import threading

# As many runs as ComfyUI's history holds. Those without a warning take no room.
_MOST_RUNS = 10_000


class RunWarnings:
    """What each node said, by prompt id. The executor's thread writes, and the server's reads."""

    def __init__(self) -> None:
        self._runs: dict[str, dict[tuple[str, ...], list[str]]] = {}
        self._lock = threading.Lock()

    def set(self, prompt_id: str, node: tuple[str, ...], warnings: list[str]) -> None:
        """Replace a node's warnings. `node` begins with the id and the type that the user sees."""
        with self._lock:
            if warnings or prompt_id in self._runs:
                self._runs.setdefault(prompt_id, {})[node] = list(warnings)
            if len(self._runs) > _MOST_RUNS:
                del self._runs[next(iter(self._runs))]

    def of(self, prompt_id: str) -> list[dict[str, str]]:
        with self._lock:
            return [
                {"node": node[0], "type": node[1], "message": message}
                for node, messages in self._runs.get(prompt_id, {}).items()
                for message in messages
            ]
