"""What a patcher has besides weights, which no file can hold.

A patch inside the model changes what its weights do, and fails the node. A setting of the sampler
is one that any file needs again, and is a note.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import comfy.sd
from comfy.model_patcher import ModelPatcher

from ...errors import GGUFError, some
from ...families.node_names import SAVE_NODE, TITLES
from ..caching.build_record import is_plain
from .bypass import bypass_hooks

# Of `model_options["transformer_options"]`: code that runs in or between the model's blocks.
_INSIDE_THE_MODEL = ("patches", "patches_replace")

_OF_THE_SAMPLER = ("model_sampling", "latent_format")
_ONLY_PRECISION = "manual_cast_dtype"


def refuse_patches(what: str) -> GGUFError:
    found = f"no file can hold {what}, so it would not be the model that ran"
    remedy = "Connect the model from before that node. Apply a LoRA with Load LoRA."
    return GGUFError(TITLES[SAVE_NODE], found, remedy)


def _is_compiled_copy(patcher: ModelPatcher, path: str, value: Any) -> bool:
    """Tell whether an object patch is only torch.compile's wrapper of the module at its path."""
    parent, _, name = path.rpartition(".")
    original = patcher.model.get_submodule(parent)._modules.get(name)
    return original is not None and getattr(value, "_orig_mod", None) is original


def _replaced_parts(patcher: ModelPatcher) -> list[str]:
    return [
        path
        for path, value in patcher.object_patches.items()
        if path.partition(".")[0] not in (*_OF_THE_SAMPLER, _ONLY_PRECISION)
        and not is_plain(value)
        and not _is_compiled_copy(patcher, path, value)
    ]


def _patches_inside(patcher: ModelPatcher) -> Iterator[str]:
    if any(patcher.hook_patches.values()):
        yield "a hook LoRA"
    if patcher.weight_wrapper_patches:
        yield f"the code that wraps the weights {some(patcher.weight_wrapper_patches)}"
    for key, injections in patcher.injections.items():
        if any(bypass_hooks(each) is None for each in injections):
            yield f"the code that was injected as {some([key])}"
    if replaced := _replaced_parts(patcher):
        yield f"what another node has put in place of {some(replaced)}"
    options = patcher.model_options.get("transformer_options", {})
    if names := [name for key in _INSIDE_THE_MODEL for name in options.get(key, ())]:
        yield f"the model patches {some(names)}"


def require_only_weights(patcher: ModelPatcher) -> None:
    """Refuse a patcher with a patch that changes its weights' effect and is not one of them.

    Call this inside `merged.as_it_was_built`, where the model has its own modules.
    """
    if found := list(_patches_inside(patcher)):
        raise refuse_patches(" or ".join(found))


def settings_of(patcher: ModelPatcher, clip: comfy.sd.CLIP | None = None) -> list[str]:
    """Name the settings that nodes have made, which a workflow with the file must make again."""
    objects = [
        path.rpartition(".")[2]
        for path, value in patcher.object_patches.items()
        if is_plain(value) or path.partition(".")[0] in _OF_THE_SAMPLER
    ]
    options = patcher.model_options | patcher.model_options.get("transformer_options", {})
    names = [*objects, *(name for name in options if name not in _INSIDE_THE_MODEL)]
    for kind, by_key in patcher.wrappers.items():
        names += [key or kind for key in by_key if key != "lazygguf"]
    if clip is not None:
        names += ["CLIP Set Last Layer"] if clip.layer_idx is not None else []
        names += list(clip.tokenizer_options)
    titles = {"model_sampling": "ModelSampling"}
    return [titles.get(name, str(name)) for name in names if name != "transformer_options"]
