"""Neither runs nor moves the layers after the last one whose output is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
from comfy.model_patcher import ModelPatcher
from torch.nn import Module

from ....quant.tensor import is_quantized
from ...attributes import temporary_attributes
from ...layers import GGMLLayer
from .known_transformers import Transformer, find_transformer
from .verdicts import Kind, has_failed


def layers_to_run(clip_model: Any, total: int) -> int:
    """Return how many layers it takes to make what an `SDClipModel` is set to read."""
    if isinstance(clip_model.layer, list) and clip_model.layer and min(clip_model.layer) >= 0:
        # These are the numbers of layers' inputs. With the final norm in place, the transformer
        # would apply it to its last output twice, so one more layer has to run.
        count = max(clip_model.layer) + bool(clip_model.layer_norm_hidden_state)
    elif clip_model.layer == "hidden" and clip_model.layer_idx is not None:
        count = clip_model.layer_idx + 1 + (total if clip_model.layer_idx < 0 else 0)
    else:
        count = total
    return count if 0 < count < total else total


def without_unread_layers(clip_model: Any, transformer: Transformer) -> Callable[..., Any]:
    """Return a `forward` for the transformer that stops after the last layer that is read.

    It takes its arguments by name.
    """
    count = layers_to_run(clip_model, len(transformer.layers))
    if transformer.traits.layers is None or count == len(transformer.layers):
        return transformer.forward
    shortened: dict[str, object] = {transformer.traits.layers: transformer.layers[:count]}
    if not clip_model.layer_norm_hidden_state:
        shortened["norm"] = None
    reads_one_layer = clip_model.layer == "hidden"

    def forward(**arguments: Any) -> Any:
        if reads_one_layer:  # A negative number would count from the new end.
            arguments["intermediate_output"] = count - 1
        with temporary_attributes(transformer.module, **shortened):
            _, intermediate = transformer.forward(**arguments)
        return None, intermediate

    return forward


def _packed_layers(module: Module) -> Iterator[GGMLLayer]:
    layers = (each for each in module.modules() if isinstance(each, GGMLLayer))
    return (layer for layer in layers if is_quantized(layer.weight))


def _unread(clip_model: Any) -> set[GGMLLayer]:
    if (transformer := find_transformer(clip_model)) is None or has_failed(clip_model, Kind.LAYERS):
        return set()
    count = layers_to_run(clip_model, len(transformer.layers))
    return set(_packed_layers(transformer.layers[count:]))


def hold_back(clip_model: Any) -> None:
    """Mark the packed weights of the unread layers to stay in their file.

    The legacy patcher would move every weight to the GPU.
    """
    for layer in _unread(clip_model):
        layer.is_held_back = layer.weight.device.type == "cpu"


def release(clip_model: Any, patcher: ModelPatcher, all_layers: bool) -> None:
    """Let the patcher load the layers that have become needed. They are never held back again."""
    held_back = {layer for layer in _packed_layers(clip_model) if layer.is_held_back}
    needed = held_back if all_layers or not held_back else held_back - _unread(clip_model)
    if not needed:
        return
    # The patcher has shared out the GPU's memory without them, so it must start anew.
    for loaded in comfy.model_management.loaded_models():
        if loaded is not None and loaded.model is patcher.model:
            loaded.unpatch_model(loaded.offload_device)
    for layer in needed:
        layer.is_held_back = False
