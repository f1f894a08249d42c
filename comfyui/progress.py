"""A node's progress bar, which no node fails for."""

from __future__ import annotations

import comfy.utils

from . import host


class NodeProgress:
    def __init__(self, steps: int) -> None:
        self.current = 0
        self._bar = host.PROGRESS_BARS.attempt(lambda: comfy.utils.ProgressBar(steps))

    def move_to(self, step: int) -> None:
        if step > self.current:
            self.current = step
            if self._bar is not None:
                host.PROGRESS_BARS.attempt(self._bar.update_absolute, step)
