"""Notices MultiGPU's DisTorch, which splits a model between devices."""

from __future__ import annotations

from comfy.model_patcher import ModelPatcher


def distorch_is_in_use() -> bool:
    """Say whether a DisTorch node has run. They set this mark before they call our loaders.

    They can split a model only if it has the legacy patcher, as ComfyUI-GGUF's always do.
    """
    return hasattr(ModelPatcher, "_distorch_patched")
