"""Chooses between ComfyUI's dynamic and legacy patcher for a load."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from typing import Any

from ..compat.distorch import distorch_is_in_use

logger = logging.getLogger("lazygguf")


def dynamic_option(comfy_loader: Callable[..., Any], disable_dynamic: bool) -> dict[str, bool]:
    """Return the keyword argument that makes `comfy_loader` use the legacy patcher, if it must.

    A ComfyUI from before dynamic VRAM does not take the argument.
    """
    known = "disable_dynamic" in inspect.signature(comfy_loader).parameters
    if known and not disable_dynamic and distorch_is_in_use():
        logger.info("lazygguf: a DisTorch node has run, so this load uses no dynamic VRAM.")
        disable_dynamic = True
    return {"disable_dynamic": True} if known and disable_dynamic else {}
