"""An encoder's result in a safetensors file: its tensors by name, and its outline as JSON.

A result is tensors, numbers and text in any lists, tuples and dicts, as ComfyUI's conditioning is.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .fingerprints import NotData, is_dense


def flatten(result: Any, tensors: dict[str, Tensor], suffix: str = "") -> Any:
    """Copy a result's tensors into `tensors`, and return its outline.

    A tensor's name is the keys that lead to it, and `suffix`.
    """

    def outline(value: Any, *path: object) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in (list, tuple):
            return {type(value).__name__: [outline(v, *path, at) for at, v in enumerate(value)]}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: outline(v, *path, key) for key, v in value.items()}}
        name = (".".join(map(str, path)) or "cond") + suffix
        if not is_dense(value) or name in tensors:
            raise NotData(value)
        # safetensors refuses tensors that share memory.
        copy = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        tensors[name] = copy
        return {"tensor": name}

    return outline(result)


def unflatten(outline: Any, tensor_named: Callable[[str], Tensor]) -> Any:
    """Rebuild a result from its outline."""
    if not isinstance(outline, dict):
        return outline
    ((kind, parts),) = outline.items()
    if kind == "tensor":
        return tensor_named(parts)
    if kind == "dict":
        return {key: unflatten(part, tensor_named) for key, part in parts.items()}
    return {"list": list, "tuple": tuple}[kind](unflatten(part, tensor_named) for part in parts)


def as_file(tensors: dict[str, Tensor], key: str, record: dict[str, Any]) -> bytes:
    """Return the bytes of a safetensors file that has `record` as JSON under `key`.

    That is its only metadata, because safetensors writes several keys in a random order.
    """
    return safetensors.torch.save(tensors, {key: json.dumps(record)})


def record_of(file: Any, key: str) -> dict[str, Any]:
    """Read the record that `as_file` stored, from a file that `safe_open` has opened."""
    return json.loads((file.metadata() or {})[key])


def has_only_finite_values(result: object) -> bool:
    """Tell whether a result is free of NaN and infinities. Masks may hold them."""
    if isinstance(result, dict):
        result = [value for key, value in result.items() if "mask" not in key]
    if isinstance(result, list | tuple):
        return all(map(has_only_finite_values, result))
    return not isinstance(result, Tensor) or bool(result.isfinite().all())


def in_dtype(result: Any, dtype: torch.dtype) -> Any:
    """Cast a result's floats to `dtype`. Token ids and masks stay as they are."""
    if isinstance(result, dict):
        return {key: v if "mask" in key else in_dtype(v, dtype) for key, v in result.items()}
    if isinstance(result, list | tuple):
        return type(result)(in_dtype(value, dtype) for value in result)
    return result.to(dtype) if isinstance(result, Tensor) and result.is_floating_point() else result
