"""Leaves out the parts of an encode whose results ComfyUI throws away.

An `SDClipModel`'s settings say which layers and positions of its transformer it reads. For the
length of its `forward`, the transformer is given less to do: see `unread_layers.py` and
`padding.py`. At any other time, such as to generate text, the model is as ComfyUI built it.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import comfy.sd
import comfy.sd1_clip
from torch.nn import Module

from ....errors import is_out_of_memory
from ...bulk import batches
from ...patching.memory import is_dynamic
from . import padding, unread_layers
from .known_transformers import Transformer, find_transformer, is_from_comfyui, temporary_attributes


def _run_transformer(
    clip_model: SkippingClipModel, transformer: Transformer, *args: Any, **options: Any
) -> Any:
    """Run the transformer's `forward` without the layers and padding that `clip_model` ignores."""
    arguments = dict(inspect.signature(transformer.forward).bind(*args, **options).arguments)
    forward = unread_layers.without_unread_layers(clip_model, transformer)
    forward = batches.in_a_batch(forward, transformer)
    if clip_model.zero_out_masked:
        return padding.run_without_zeroed_padding(forward, transformer, arguments)
    if clip_model.padding_is_cut_off:
        return padding.run_without_cut_padding(forward, transformer, arguments)
    return forward(**arguments)


class SkippingClipModel(comfy.sd1_clip.SDClipModel):
    """A mixin that precedes the class of an `SDClipModel`, and skips within its `forward`."""

    padding_is_cut_off = False

    def forward(self, *args: Any, **options: Any) -> Any:
        transformer = find_transformer(self)
        if transformer is None or not is_from_comfyui(super().forward, "comfy.sd1_clip"):
            return super().forward(*args, **options)
        forward = functools.partial(_run_transformer, self, transformer)
        with temporary_attributes(transformer.module, forward=forward):
            return super().forward(*args, **options)


class SkippingLTX(Module):
    """A mixin that precedes LTX-2's `LTXAVTEModel`, which cuts off the padding on the left."""

    def encode_token_weights(self, *args: Any, **options: Any) -> Any:
        """Encode without the left padding, and again in full if ComfyUI turns out to read that.

        No setting says that it cuts. But one position of NaN stands in for the padding, so a
        ComfyUI that reads the padding gives NaN or trips over the length.
        """
        encode = super().encode_token_weights  # type: ignore[misc]
        for clip_model in _clip_models(self):
            try:
                with temporary_attributes(clip_model, padding_is_cut_off=True):
                    result = encode(*args, **options)
                if result[0].isfinite().all():
                    return result
            except (RuntimeError, IndexError) as error:
                if is_out_of_memory(error):
                    raise
        return encode(*args, **options)


def _mix_in(module: Module, mixin: type) -> None:
    """Put `mixin` before a module's class, under that class's name.

    Other packs know ComfyUI's classes by their names.
    """
    own = type(module)
    module.__class__ = type(own.__name__, (mixin, own), {"__module__": own.__module__})


def _clip_models(model: Module) -> list[SkippingClipModel]:
    return [each for each in model.modules() if isinstance(each, SkippingClipModel)]


def enable_skipping(clip: comfy.sd.CLIP) -> None:
    """Mix skipping into a freshly built CLIP, and keep its unread layers off the GPU."""
    for module in clip.cond_stage_model.modules():
        if isinstance(module, comfy.sd1_clip.SDClipModel) and find_transformer(module):
            _mix_in(module, SkippingClipModel)
        elif "LTXAVTEModel" in [each.__name__ for each in type(module).__mro__]:
            _mix_in(module, SkippingLTX)
    # Dynamic VRAM moves a weight only when its layer runs.
    if not is_dynamic(clip.patcher):
        for clip_model in _clip_models(clip.cond_stage_model):
            unread_layers.hold_back(clip_model)


def release_layers_that_will_run(clip: comfy.sd.CLIP, to_generate: bool = False) -> None:
    """Stop holding back the layers that the next encode or generation needs.

    Call this before ComfyUI loads the model onto its device.
    """
    for clip_model in _clip_models(clip.cond_stage_model):
        unread_layers.release(clip_model, clip.patcher, all_layers=to_generate)
