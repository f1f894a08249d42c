"""Changes an instance of ComfyUI's for the length of one call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def temporary_attributes(module: Any, **attributes: object) -> Iterator[None]:
    """Shadow attributes of a module for the length of the block.

    The module's code finds them, but its submodules and state dict are unchanged.
    """
    own = {name: vars(module)[name] for name in attributes if name in vars(module)}
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(own)
