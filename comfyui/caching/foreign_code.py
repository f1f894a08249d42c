"""Finds other packs' code in a text encoder. What code does cannot be put in a key."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import comfy.sd
from torch.nn.modules import module as torch_module

from ...errors import brief
from ..patching.patched_layer import PatchedLayer
from .build_record import BuildRecord, NotCacheable, classes_of

_OUR_PACKAGE = __name__.removesuffix(".comfyui.caching.foreign_code")
_KNOWN_PACKAGES = {"comfy", "comfy_extras", "torch", *sys.stdlib_module_names}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}

# Packs replace these methods, and an encode runs none of them.
_NOT_RUN = {"__init__", "tokenize", "generate", "decode"}


@functools.cache
def _is_known(module_name: str, file: str) -> bool:
    """Say whether a module is ComfyUI's, ours or a library's."""
    is_ours = f"{module_name}.".startswith(f"{_OUR_PACKAGE}.")
    is_library = not _LIBRARY_FOLDERS.isdisjoint(Path(file).parts)
    return is_ours or is_library or module_name.partition(".")[0] in _KNOWN_PACKAGES


def _foreign_file(value: object) -> str | None:
    """Return the file of a callable that is another pack's, and None for any other value.

    A function is known by its globals, because `functools.wraps` copies its module name.
    """
    while isinstance(value, functools.partial | MethodType | staticmethod | classmethod):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if not callable(value) or inspect.isclass(value):
        return None
    if isinstance(value, FunctionType):
        home = value.__globals__
    else:
        home = vars(sys.modules.get(type(value).__module__) or type(value))
    name, file = home.get("__name__") or "", home.get("__file__") or ""
    return None if _is_known(name, file) else file or name or "code without a file"


def _in_classes(classes: Iterable[type]) -> Iterator[Any]:
    """Yield the classes' attributes, and the globals of the ComfyUI modules that define them."""
    ancestors = {ancestor for each in classes for ancestor in each.__mro__}
    for ancestor in ancestors:
        yield from (value for name, value in vars(ancestor).items() if name not in _NOT_RUN)
    for name in {ancestor.__module__ for ancestor in ancestors}:
        if name.startswith(("comfy.text_encoders.", "comfy.sd1_clip", "comfy.clip_model")):
            yield from vars(sys.modules[name]).values()


def _all_code(clip: comfy.sd.CLIP) -> Iterator[Any]:
    """Yield each value that an encode may call: methods, hooks, weight functions and callbacks."""
    modules = list(clip.cond_stage_model.modules())
    yield from _in_classes({type(clip), *map(type, modules)})
    yield from (value for name, value in vars(clip).items() if name not in _NOT_RUN)
    yield from torch_module._global_forward_hooks.values()
    yield from torch_module._global_forward_pre_hooks.values()
    for module in modules:
        yield from filter(callable, vars(module).values())
        yield from module._forward_hooks.values()
        yield from module._forward_pre_hooks.values()
        yield from getattr(module, "weight_function", ())
        yield from getattr(module, "bias_function", ())
    for by_key in (*clip.patcher.callbacks.values(), *clip.patcher.wrappers.values()):
        for functions in by_key.values():
            yield from functions


def refuse_foreign_code(clip: comfy.sd.CLIP, record: BuildRecord) -> None:
    if any(clip.patcher.injections.values()) or clip.patcher.weight_wrapper_patches:
        raise NotCacheable("a bypass LoRA or another pack has put code into the text encoder")
    if classes_of(clip.cond_stage_model) != record.classes:
        raise NotCacheable("another node has replaced a part of the text encoder")
    layers = (each for each in clip.cond_stage_model.modules() if isinstance(each, PatchedLayer))
    if any(layer.was_assigned for layer in layers):
        raise NotCacheable("another node has replaced a weight of the text encoder")
    for value in _all_code(clip):
        if file := _foreign_file(value):
            raise NotCacheable(f"the text encoder runs another pack's code ({brief(file, 300)})")
