"""`GGMLOps`, the layers to give ComfyUI as `custom_operations`, and the tensor that they hold."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .quant.tensor import GGMLTensor

if TYPE_CHECKING:
    from .comfyui.layers import GGMLOps

__all__ = ["GGMLOps", "GGMLTensor"]


def __getattr__(name: str) -> Any:
    if name == "GGMLOps":  # It derives from ComfyUI's layers, so only asking for it needs ComfyUI.
        from .comfyui.layers import GGMLOps

        return GGMLOps
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
