"""Chooses between ComfyUI's dynamic and legacy patcher for a load."""

from __future__ import annotations

import logging

from .. import host
from ..compat.distorch import distorch_is_in_use

logger = logging.getLogger("lazygguf")


def dynamic_option(disable_dynamic: bool) -> dict[str, bool]:
    """Return the keyword argument that makes a loader use the legacy patcher, if it must."""
    if not host.LEGACY_PATCHER.is_expected:
        return {}
    if not disable_dynamic and distorch_is_in_use():
        logger.info("lazygguf: a DisTorch node has run, so this load uses no dynamic VRAM.")
    elif not disable_dynamic and host.DYNAMIC_VRAM.works():
        return {}
    host.LEGACY_PATCHER.require()
    return {"disable_dynamic": True}
