"""A CLIP that runs the model which its patcher patches, and gives no NaN as conditioning.

For hooks with dynamic VRAM, and for another device, ComfyUI gives a CLIP a patcher over a second
load of the model. Its own class goes on running the first, and so drops the patches in silence.
"""

from __future__ import annotations

from typing import Any

import comfy.sd
from torch import Tensor

from ..damage.finding import not_finite
from .encode_progress import showing_progress
from .skipping import release_layers_that_will_run


def _is_finite(result: object) -> bool:
    """For whatever an encode returns. A mask may hold infinities."""
    if isinstance(result, dict):
        result = [value for key, value in result.items() if "mask" not in key]
    if isinstance(result, list | tuple):
        return all(map(_is_finite, result))
    return not isinstance(result, Tensor) or bool(result.isfinite().all())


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

    def load_model(self, *args: Any, **options: Any) -> Any:
        release_layers_that_will_run(self)
        return super().load_model(*args, **options)

    def generate(self, *args: Any, **options: Any) -> Any:
        release_layers_that_will_run(self, to_generate=True)
        return super().generate(*args, **options)

    def encode_from_tokens(self, *args: Any, **options: Any) -> Any:
        with showing_progress(self.cond_stage_model):
            return self._checked(super().encode_from_tokens(*args, **options))

    def encode_from_tokens_scheduled(self, *args: Any, **options: Any) -> Any:
        """With hooks, this does not call the other."""
        return self._checked(super().encode_from_tokens_scheduled(*args, **options))

    def _checked(self, result: Any) -> Any:
        if not _is_finite(result):
            raise not_finite(
                getattr(self.cond_stage_model, "lazygguf_paths", ["The text encoder"]),
                "If it finds nothing, try without LoRAs and embeddings, or with the device cpu.",
            )
        return result
