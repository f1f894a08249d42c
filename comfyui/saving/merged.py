"""The weights of a MODEL or a CLIP of the graph, with its LoRAs and merges baked in.

No model is loaded or changed for that. Each weight is merged in float32 when its turn comes.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import comfy.lora
import comfy.model_patcher
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy_kitchen.tensor.base import QuantizedTensor
from torch import Tensor

from ...errors import GGUFError, brief, some
from ...families.node_names import SAVE_NODE, TITLES
from ...quant.tensor import is_quantized, with_params
from ...quantize.model import Weight
from ...quantize.safetensors_files import refuse_other_quantization
from ...storage.safetensors_stream import DTYPES
from ..patching.lora import resizes
from . import bypass, unsaved

TITLE = TITLES[SAVE_NODE]

# What ComfyUI's fp8 layers keep beside a weight. `convert_weight` has applied it.
SCALES = (".weight_scale", ".weight_scale_2", ".input_scale", ".scale_weight", ".scale_input")


def _type_before_upcast(weight: Tensor) -> str:
    """Return the narrowest type that holds a float32 weight exactly, which its file had."""
    narrower = (name for name in ("BF16", "F16") if Weight.of(weight).is_held_by(DTYPES[name]))
    return next(narrower, "F32")


def weight_of(patcher: ModelPatcher, key: str, patched: bool = True) -> Weight:
    """Return one weight of the model, which loads with its patches merged in.

    As in `ModelPatcher.get_key_patches`: whatever is loaded, the backup is unmerged.
    """
    weight, _, convert = comfy.model_patcher.get_key_weight(patcher.model, key)
    if key in patcher.backup:
        weight = patcher.backup[key].weight
    elif key in patcher.hook_backup:
        weight = patcher.hook_backup[key][0]
    weight = with_params(weight, patches=None) if is_quantized(weight) else weight.detach()
    if type(weight) is not Tensor and not isinstance(weight, QuantizedTensor):
        found = f"the weight {brief(key)} is in another pack's format"
        raise GGUFError(TITLE, found, "Load the model with ComfyUI's or lazygguf's loader.")
    patches = patcher.patches.get(key, []) if patched else []
    unpatched = Weight.of(weight)
    if type(weight) is Tensor and weight.dtype == torch.float32:  # As on a CPU, or an old card.
        type_in_file = functools.cache(lambda: _type_before_upcast(weight))
        unpatched = replace(unpatched, type_in_file=type_in_file)
    if not patches and (is_quantized(weight) or type(weight) is Tensor):
        return unpatched

    def merged() -> Tensor:
        dense = weight.to("cpu", torch.float32, copy=not is_quantized(weight))
        dense = convert(dense, inplace=True) if convert else dense
        dense = dense.dequantize() if isinstance(dense, QuantizedTensor) else dense
        return comfy.lora.calculate_weight(patches, dense, key)

    shape = merged().shape if resizes(patches, weight, key) else weight.shape
    return replace(unpatched, shape=tuple(shape), load=merged)


def _with_bypass(weight: Weight, bias: Weight | None, hooks: list[Any], key: str) -> Weight:
    def merged() -> Tensor:
        return bypass.merge_bypass(hooks, key, weight.values(), bias.values() if bias else None)

    return replace(weight, load=merged)


@contextlib.contextmanager
def as_it_was_built(patcher: ModelPatcher) -> Iterator[None]:
    """Take out of the model, for the block, what the clone that ran last has put into it."""
    with patcher.use_ejected(), contextlib.ExitStack() as stack:
        for path, original in reversed(patcher.object_patches_backup.items()):
            patched = comfy.utils.set_attr(patcher.model, path, original)
            stack.callback(comfy.utils.set_attr, patcher.model, path, patched)
        yield


def weights_under(patcher: ModelPatcher, path: str) -> dict[str, Weight]:
    """Return the patched weights of one module. Call this inside `as_it_was_built`."""
    root = patcher.model.get_submodule(path)
    named = (
        root.named_parameters(remove_duplicate=False),
        root.named_buffers(remove_duplicate=False),
    )
    own = {key for key, _ in itertools.chain(*named)}
    keys = [key for key in root.state_dict() if key in own and not key.endswith(SCALES)]
    refuse_other_quantization(TITLE, keys)
    weights = {key: weight_of(patcher, f"{path}.{key}") for key in keys}
    hooks = bypass.hooks_on(patcher)
    for name, layer in root.named_modules():
        if layer in hooks:
            key, bias = f"{name}.weight", weights.get(f"{name}.bias")
            weights[key] = _with_bypass(weights[key], bias, hooks[layer], f"{path}.{key}")
    return weights


def patched_keys(patcher: ModelPatcher) -> set[str]:
    hooks = bypass.hooks_on(patcher)
    bypassed = (f"{name}.weight" for name, layer in patcher.model.named_modules() if layer in hooks)
    return {*patcher.patches, *bypassed}


def require_all_saved(keys: set[str]) -> None:
    """Refuse the patched keys that no file has a place for, if there are any."""
    if keys:
        raise unsaved.refuse_patches(f"the patches of {some(sorted(keys))}")
