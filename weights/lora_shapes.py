"""The shapes of a LoRA's tensors: the axes that writers drop, and whether they fit a model.

ComfyUI only logs a tensor that does not fit, and leaves that layer as it was.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from ..errors import GGUFError, brief
from ..quant.tensor import StateDict
from .diffusion import restore_shape

Shape = tuple[int, ...]

# A layer's name, and the part that a tensor has in its change. These are ComfyUI's spellings.
_FACTOR = re.compile(
    r"(.+?)[._](?:lora(?:_linear_layer)?[._](up|down|mid|[ABab])(?:\.default)?(?:\.weight)?"
    r"|((?:hada|lokr)_[wt]\w+|dora_scale|reshape_weight))"
)
_SPELLINGS = {"A": "down", "a": "down", "B": "up", "b": "up"}
# With one of these, a change has another shape than its factors show.
_RESHAPING = {"mid", "hada_t1", "lokr_t2", "reshape_weight"}


def _names_by_layer(lora: StateDict) -> dict[str, dict[str, str]]:
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_FACTOR.fullmatch, lora)):
        part = match[2] or match[3]
        layers[match[1]][_SPELLINGS.get(part, part)] = match[0]
    return layers


def with_first_axes(lora: StateDict) -> StateDict:
    """Restore a factor's first axis of the size 1, as at rank 1, which ggml's writers drop."""
    restored = {}
    for parts in _names_by_layer(lora).values():
        names = [name for part, name in parts.items() if part != "reshape_weight"]
        is_conv2d = any(lora[name].ndim == 4 for name in names)
        for name in names:
            if lora[name].ndim == 1 or (is_conv2d and lora[name].ndim == 3):
                restored[name] = lora[name][None]
    return lora | restored


def _product(left: Shape, right: Shape) -> Shape:
    """Return the shape of two factors' product, which has no rows if their ranks differ."""
    return (left[0] if math.prod(left[1:]) == right[0] else 0, *right[1:])


def _shape_of_change(parts: Mapping[str, Shape]) -> Shape | None:
    if parts.keys() & _RESHAPING:
        return None
    for left, right in (("up", "down"), ("hada_w1_a", "hada_w1_b")):
        if left in parts and right in parts:
            return _product(parts[left], parts[right])
    if not any(part.startswith("lokr_") for part in parts):
        return None
    first, second = (
        parts.get(name) or _product(parts[f"{name}_a"], parts[f"{name}_b"])
        for name in ("lokr_w1", "lokr_w2")
    )
    return (first[0] * second[0], first[1] * second[1], *second[2:])


def fitted_to(path: str, lora: StateDict, shapes: Mapping[str, Shape]) -> StateDict:
    """Refuse a LoRA that does not fit, and give its differences the axes of their weights.

    `shapes` has the shape of each weight that the models have, by the LoRA's name for its layer.
    """
    layers = _names_by_layer(lora)
    for layer in layers.keys() & shapes.keys():
        parts = {part: tuple(lora[name].shape) for part, name in layers[layer].items()}
        found, wanted = _shape_of_change(parts), shapes[layer]
        if found and (found[0], math.prod(found)) != (wanted[0], math.prod(wanted)):
            raise does_not_fit(path, layer, found, wanted)
    restored = {}
    for name, difference in lora.items():
        layer, _, part = name.rpartition(".")
        is_resized = "reshape_weight" in layers.get(layer, ())
        if part in ("diff", "diff_b") and layer in shapes and not is_resized:
            wanted = shapes[layer] if part == "diff" else shapes[layer][:1]
            if (fitting := restore_shape(difference, wanted)) is None:
                raise does_not_fit(path, name, tuple(difference.shape), wanted)
            restored[name] = fitting
    return lora | restored


def does_not_fit(path: str, name: str, found: Shape, wanted: Shape) -> GGUFError:
    detail = f"{brief(name)} is for a weight of the shape {found}, and the model's has {wanted}"
    remedy = "Connect the model that it was trained for."
    return GGUFError(path, "this LoRA is for a model of another size", remedy, detail)
