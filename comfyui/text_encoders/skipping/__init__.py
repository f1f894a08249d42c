"""Leaves out the parts of an encode whose results ComfyUI throws away.

An `SDClipModel`'s settings say which layers and positions of its transformer it reads. For the
length of its `forward`, the transformer is given less to do: see `unread_layers.py` and
`padding.py`. At any other time, such as to generate text, the model is as ComfyUI built it.

On a ComfyUI whose encoders are not the tested ones, each kind of skipping must first pass its
comparison in `proof.py`. `verdicts.py` remembers the outcome.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection
from typing import Any

import comfy.sd
import comfy.sd1_clip
from torch.nn import Module

from ....errors import is_out_of_memory
from ... import host
from ...attributes import temporary_attributes
from ...bulk import batches
from . import padding, proof, unread_layers, verdicts
from .known_transformers import Transformer, find_transformer, is_from_comfyui
from .verdicts import Kind

SWITCH = "LAZYGGUF_SKIPPING"


def is_switched_on() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() not in ("off", "0", "false", "no")


def _run_transformer(
    clip_model: SkippingClipModel,
    transformer: Transformer,
    kinds: Collection[Kind],
    *args: Any,
    **options: Any,
) -> Any:
    """Run the transformer's `forward` with these kinds of skipping."""
    arguments = dict(inspect.signature(transformer.forward).bind(*args, **options).arguments)
    forward = transformer.forward
    if Kind.LAYERS in kinds:
        forward = unread_layers.without_unread_layers(clip_model, transformer)
    if Kind.BATCH in kinds:
        forward = batches.in_a_batch(forward, transformer)
    if Kind.ZEROED_PADDING in kinds:
        return padding.run_without_zeroed_padding(forward, transformer, arguments)
    if Kind.CUT_PADDING in kinds:
        return padding.run_without_cut_padding(forward, transformer, arguments)
    return forward(**arguments)


class SkippingClipModel(comfy.sd1_clip.SDClipModel):
    """A mixin that precedes the class of an `SDClipModel`, and skips within its `forward`."""

    padding_is_cut_off = False
    # What a proof tries, in place of what is wanted and trusted.
    kinds_on_trial: Collection[Kind] | None = None

    def shortenable(self) -> Transformer | None:
        """Return the transformer, if it is known and no other pack has a hand in the encode."""
        is_stock = is_from_comfyui(super().forward, "comfy.sd1_clip")
        return find_transformer(self) if is_stock else None

    def _wanted_kinds(self, transformer: Transformer) -> list[Kind]:
        total, masks = len(transformer.layers), transformer.traits.masks_padding
        applies = {
            Kind.ZEROED_PADDING: masks and self.zero_out_masked,
            Kind.CUT_PADDING: masks and self.padding_is_cut_off and not self.zero_out_masked,
            Kind.LAYERS: unread_layers.layers_to_run(self, total) < total,
            Kind.BATCH: masks and batches.is_gathering(),
        }
        return [kind for kind in applies if applies[kind]]

    def _trusted_kinds(self, transformer: Transformer, tokens: Any) -> list[Kind]:
        """Return the wanted kinds that are proved, each together with those before it."""
        wanted = self._wanted_kinds(transformer)
        if not wanted or verdicts.is_tested_source():
            return wanted
        # No proof has an image or audio, and these take other paths through the transformer.
        if any(isinstance(token, dict) for row in tokens for token in row):
            return []
        trusted: list[Kind] = []
        prompt = tokens[0]
        length = proof.length_for(len(prompt))
        for kind in wanted:
            kinds = [*trusted, kind]
            prove = functools.partial(proof.of_clip_model, self, transformer, prompt, kinds, length)
            if verdicts.is_trusted(self, kind, length, prove):
                trusted = kinds
                if kind in (Kind.ZEROED_PADDING, Kind.CUT_PADDING):  # The padding will not run.
                    length = proof.length_for(sum(not padding.is_padding(self, x) for x in prompt))
        return trusted

    def forward(self, tokens: Any, *args: Any, **options: Any) -> Any:
        transformer, kinds = self.shortenable(), self.kinds_on_trial
        if transformer and kinds is None:
            kinds = host.SKIPPING.attempt(self._trusted_kinds, transformer, tokens)
        if not transformer or not kinds:
            return super().forward(tokens, *args, **options)
        forward = functools.partial(_run_transformer, self, transformer, kinds)
        with temporary_attributes(transformer.module, forward=forward):
            return super().forward(tokens, *args, **options)


class SkippingLTX(Module):
    """A mixin that precedes LTX-2's `LTXAVTEModel`, which cuts off the padding on the left."""

    def _cut_is_trusted(self, encode: Callable[..., Any], clip_model: Any, tokens: Any) -> bool:
        length = proof.length_for(max(len(row) for rows in tokens.values() for row in rows))
        prove = functools.partial(proof.of_ltx_cut, self, encode, clip_model, tokens, length)
        return verdicts.is_trusted(clip_model, Kind.LTX_CUT, length, prove)

    def encode_token_weights(self, tokens: Any, *args: Any, **options: Any) -> Any:
        """Encode without the left padding, and again in full if ComfyUI turns out to read that.

        No setting says that it cuts. But one position of NaN stands in for the padding, so a
        ComfyUI that reads the padding gives NaN or trips over the length.
        """
        encode = super().encode_token_weights  # type: ignore[misc]
        for clip_model in filter(SkippingClipModel.shortenable, _clip_models(self)):
            if not host.SKIPPING.attempt(self._cut_is_trusted, encode, clip_model, tokens):
                continue
            try:
                with temporary_attributes(clip_model, padding_is_cut_off=True):
                    result = encode(tokens, *args, **options)
                if result[0].isfinite().all():
                    return result
            except (RuntimeError, IndexError) as error:
                if is_out_of_memory(error):
                    raise
        return encode(tokens, *args, **options)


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
    if not host.is_dynamic(clip.patcher):
        for clip_model in _clip_models(clip.cond_stage_model):
            unread_layers.hold_back(clip_model)


def release_layers_that_will_run(clip: comfy.sd.CLIP, to_generate: bool = False) -> None:
    """Stop holding back the layers that the next encode or generation needs.

    Call this before ComfyUI loads the model onto its device.
    """
    for clip_model in _clip_models(clip.cond_stage_model):
        host.SKIPPING.attempt(unread_layers.release, clip_model, clip.patcher, to_generate)
