"""Neither runs nor moves the layers after the last one whose output is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
from comfy.model_patcher import ModelPatcher
from torch.nn import Module

from ....quant.tensor import is_quantized
from ...layers import GGMLLayer
from .known_transformers import Transformer, find_transformer, temporary_attributes


def layers_to_run(wrapper: Any, total: int) -> int:
    """How many layers it takes to make what `SDClipModel.forward` reads, as it is now set."""
    if isinstance(wrapper.layer, list) and wrapper.layer and min(wrapper.layer) >= 0:
        # These are the numbers of layers' inputs. With the final norm in place, the stack would
        # apply it to its last output twice, so one more layer has to run.
        count = max(wrapper.layer) + bool(wrapper.layer_norm_hidden_state)
    elif wrapper.layer == "hidden" and wrapper.layer_idx is not None:
        count = wrapper.layer_idx + 1 + (total if wrapper.layer_idx < 0 else 0)
    else:
        count = total
    return count if 0 < count < total else total


def without_unread_layers(wrapper: Any, stack: Transformer) -> Callable[..., Any]:
    """The stack's `forward`, which takes its arguments by name."""
    count = layers_to_run(wrapper, len(stack.layers))
    if stack.kind.layers is None or count == len(stack.layers):
        return stack.forward
    shortened: dict[str, object] = {stack.kind.layers: stack.layers[:count]}
    if not wrapper.layer_norm_hidden_state:
        shortened["norm"] = None
    reads_one_layer = wrapper.layer == "hidden"

    def forward(**arguments: Any) -> Any:
        if reads_one_layer:  # A negative number would count from the new end.
            arguments["intermediate_output"] = count - 1
        with temporary_attributes(stack.module, **shortened):
            _, intermediate = stack.forward(**arguments)
        return None, intermediate

    return forward


def _packed_layers(module: Module) -> Iterator[GGMLLayer]:
    layers = (each for each in module.modules() if isinstance(each, GGMLLayer))
    return (layer for layer in layers if is_quantized(layer.weight))


def _unread(wrapper: Any) -> set[GGMLLayer]:
    if (stack := find_transformer(wrapper)) is None:
        return set()
    return set(_packed_layers(stack.layers[layers_to_run(wrapper, len(stack.layers)) :]))


def hold_back(wrapper: Any) -> None:
    """The legacy patcher would move every weight to the GPU. These now stay in their file."""
    for layer in _unread(wrapper):
        layer.is_held_back = layer.weight.device.type == "cpu"


def release(wrapper: Any, patcher: ModelPatcher, all_layers: bool) -> None:
    """Let the patcher load the layers that are now needed. They are never held back again."""
    held_back = {layer for layer in _packed_layers(wrapper) if layer.is_held_back}
    needed = held_back if all_layers or not held_back else held_back - _unread(wrapper)
    if not needed:
        return
    # The patcher has shared out the GPU's memory without them, so it must start anew.
    for loaded in comfy.model_management.loaded_models():
        if loaded is not None and loaded.model is patcher.model:
            loaded.unpatch_model(loaded.offload_device)
    for layer in needed:
        layer.is_held_back = False
