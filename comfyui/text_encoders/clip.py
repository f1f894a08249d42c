"""A CLIP that runs the model which its patcher patches, gives no NaN, and may have a disk cache.

For hooks with dynamic VRAM, and for another device, ComfyUI gives a CLIP a patcher over a second
load of the model. Its own class goes on running the first, and so drops the patches in silence.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import comfy.sd

from ...damage.finding import not_finite
from ...storage.cache import EncodingCache
from ...storage.results import has_only_finite_values
from .. import host
from ..caching import cached
from ..caching.build_record import forget_build
from ..caching.status import CacheStatus
from .encode_progress import encode_progress_bar
from .skipping import release_layers_that_will_run


def arguments_of(method: Callable[..., Any], *args: Any, **options: Any) -> dict[str, Any]:
    """Return a call's arguments by name, with the defaults.

    So a call has one cache key however it is spelled.
    """
    bound = inspect.signature(method).bind(*args, **options)
    bound.apply_defaults()
    return dict(bound.arguments)


def _no_hooks(result: Any) -> Any:
    """Return a result without its hooks, for the cache.

    They are for the sampler. They are no data, and come from the CLIP.
    """
    if isinstance(result, dict):
        return {key: value for key, value in result.items() if key != "hooks"}
    return result


class CLIP(comfy.sd.CLIP):
    """The class of the CLIPs from our loaders. Other packs know an encoder by this class name."""

    disk_cache: EncodingCache | None = None
    cache_status: CacheStatus | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "patcher":  # Some packs set it to None, to free the model.
            old, new = (getattr(each, "model", None) for each in (vars(self).get(name), value))
            if new is not None and new is not old:
                self.cond_stage_model = new
        super().__setattr__(name, value)

    def clone(self, *args: Any, **options: Any) -> comfy.sd.CLIP:
        clone = super().clone(*args, **options)
        clone.__class__ = type(self)
        clone.disk_cache, clone.cache_status = self.disk_cache, self.cache_status
        if clone.patcher.model is not self.patcher.model:
            clone.cond_stage_model = clone.patcher.model
        return clone

    def load_sd(self, *args: Any, **options: Any) -> Any:
        forget_build(self)
        return super().load_sd(*args, **options)

    def load_model(self, *args: Any, **options: Any) -> Any:
        release_layers_that_will_run(self)
        return super().load_model(*args, **options)

    def generate(self, *args: Any, **options: Any) -> Any:
        host.GENERATION.require()
        release_layers_that_will_run(self, to_generate=True)
        return super().generate(*args, **options)

    def encode_from_tokens(self, *args: Any, **options: Any) -> Any:
        stock = super().encode_from_tokens

        def encode() -> Any:
            with encode_progress_bar(self.cond_stage_model):
                return self._checked(stock(*args, **options))

        if self.disk_cache is None:
            return encode()
        result = cached(self, arguments_of(stock, *args, **options), lambda: _no_hooks(encode()))
        return self.add_hooks_to_dict(result) if isinstance(result, dict) else result

    def encode_from_tokens_scheduled(self, *args: Any, **options: Any) -> Any:
        """Encode and check the result, and cache it here if there is a schedule of hooks.

        With a schedule, ComfyUI does not call `encode_from_tokens`, which caches all other results.
        """
        stock = super().encode_from_tokens_scheduled
        if (
            self.disk_cache is None
            or self.patcher.forced_hooks is None
            or not self.use_clip_schedule
        ):
            return self._checked(stock(*args, **options))
        # Of what a node adds to each conditioning, only these two change what is encoded.
        arguments = arguments_of(stock, *args, **options)
        added, show_pbar = arguments["add_dict"], arguments.pop("show_pbar")
        limits = {key: added[key] for key in ("start_percent", "end_percent") if key in added}
        arguments["add_dict"] = limits

        def encode() -> Any:
            conditioning = self._checked(stock(**arguments, show_pbar=show_pbar))
            return [[cond, _no_hooks(extra)] for cond, extra in conditioning]

        conditioning = cached(self, arguments, encode)
        return [[cond, self.add_hooks_to_dict(extra | added)] for cond, extra in conditioning]

    def _checked(self, result: Any) -> Any:
        if not has_only_finite_values(result):
            raise not_finite(
                getattr(self.cond_stage_model, "lazygguf_paths", ["The text encoder"]),
                "If it finds nothing, try without LoRAs and embeddings, or with the device cpu.",
            )
        return result
