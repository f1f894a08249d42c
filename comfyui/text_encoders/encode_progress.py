"""Moves a node's progress bar while its text encoder runs.

Our layers report here themselves. torch's hooks would turn off `skipping`, which takes any hook for
another pack's.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

from torch.nn import Linear, Module

from ..progress import NodeProgress

_STEPS = 100


class _EncodeProgress:
    """The progress bar of one encode.

    A layer's share is its number of weights. Those that are held back will not run.
    """

    def __init__(self, model: Module) -> None:
        self.waiting: dict[Module, int] = {
            layer: math.prod(layer.weight_shape)  # type: ignore[arg-type]
            for layer in model.modules()
            if isinstance(layer, Linear) and not getattr(layer, "is_held_back", True)
        }
        self.total, self.done = sum(self.waiting.values()), 0
        self.bar = NodeProgress(_STEPS)

    def reach(self, layer: Module) -> None:
        if share := self.waiting.pop(layer, 0):
            self.bar.move_to(_STEPS * self.done // self.total)
            self.done += share


_current: ContextVar[_EncodeProgress | None] = ContextVar("lazygguf_progress", default=None)


@contextlib.contextmanager
def encode_progress_bar(model: Module) -> Iterator[None]:
    token = _current.set(_EncodeProgress(model))
    try:
        yield
    finally:
        _current.reset(token)


def reach(layer: Module) -> None:
    """Tell the current encode's progress bar, if there is one, that `layer` is about to run."""
    if progress := _current.get():
        progress.reach(layer)
