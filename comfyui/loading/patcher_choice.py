"""Chooses between ComfyUI's dynamic and legacy patcher for a load."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..compat.distorch import distorch_is_in_use


def dynamic_option(comfy_loader: Callable[..., Any], disable_dynamic: bool) -> dict[str, bool]:
    """Return the keyword argument that makes `comfy_loader` use the legacy patcher, if it must.

    A ComfyUI from before dynamic VRAM does not take the argument.
    """
    known = "disable_dynamic" in inspect.signature(comfy_loader).parameters
    return {"disable_dynamic": True} if known and (disable_dynamic or distorch_is_in_use()) else {}
