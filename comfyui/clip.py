"""A CLIP that runs the model which its patcher patches.

For hooks with dynamic VRAM, and for another device, ComfyUI gives a CLIP a patcher over a second
load of the model. Its own class goes on running the first, and so drops the patches in silence.
"""

from __future__ import annotations

from typing import Any

import comfy.sd


class CLIP(comfy.sd.CLIP):
    """Other packs know an encoder by this class name."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "patcher":  # Some packs set it to None, to free the model.
            old, new = (getattr(each, "model", None) for each in (vars(self).get(name), value))
            if new is not None and new is not old:
                self.cond_stage_model = new
        super().__setattr__(name, value)

    def clone(self, *args: Any, **options: Any) -> comfy.sd.CLIP:
        clone = super().clone(*args, **options)
        clone.__class__ = type(self)
        if clone.patcher.model is not self.patcher.model:
            clone.cond_stage_model = clone.patcher.model
        return clone
