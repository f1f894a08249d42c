"""Watches ComfyUI load state dicts. It only logs a missing weight, and runs on stray memory."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from ..dequant import dequantize_tensor
from ..loader import is_placeholder
from ..quant.tensor import is_quantized, with_params
from .layers import LazyLayer


@dataclass
class LoadRecord:
    """One `load_state_dict`. torch fills the two lists as it goes."""

    root: Module
    given: set[int]
    missing: list[str]
    unexpected: list[str]

    def took_from(self, weights: Mapping[str, Tensor]) -> bool:
        return any(id(weight) in self.given for weight in weights.values())


class ShapeMismatch(Exception):
    def __init__(
        self, load: LoadRecord, key: str, found: tuple[int, ...], wanted: tuple[int, ...]
    ) -> None:
        super().__init__(
            f"{key} has the shape {found}, "
            f"where ComfyUI's {type(load.root).__name__} needs {wanted}"
        )
        self.load = load


def _declared(root: Module) -> dict[str, tuple[int, ...]]:
    shapes = {key: tuple(value.shape) for key, value in root.state_dict(keep_vars=True).items()}
    for path, module in root.named_modules():
        if isinstance(module, LazyLayer):
            shapes[f"{path}.weight".lstrip(".")] = module.weight_shape
    return shapes


def _reshaped(weight: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """GGUF writers drop axes of size 1, add them, and merge the leading ones to fit four."""
    found, wanted = ([size for size in sizes if size != 1] for sizes in (weight.shape, shape))
    merged = len(shape) > 4 and tuple(weight.shape) == (shape[0] * shape[1], *shape[2:])
    if found != wanted and not merged:
        return None
    if is_quantized(weight) and shape[-1:] == weight.shape[-1:]:
        return with_params(weight, orig_shape=shape)
    return dequantize_tensor(weight).reshape(shape)


def _fit(load: LoadRecord, state: dict[str, Tensor]) -> None:
    for key, shape in _declared(load.root).items():
        weight = state.get(key)
        if weight is not None and is_placeholder(weight):
            del state[key]
        elif (
            weight is not None
            and weight.shape != shape
            and key.removesuffix("weight") + "comfy_quant" not in state
        ):
            if (fitted := _reshaped(weight, shape)) is None:
                raise ShapeMismatch(load, key, tuple(weight.shape), shape)
            state[key] = fitted


@contextlib.contextmanager
def watch_loads() -> Iterator[list[LoadRecord]]:
    """Record, and fit to its model, each state dict loaded into a module built within the block."""
    loads: list[LoadRecord] = []
    handles: dict[Module, Any] = {}
    thread = threading.get_ident()

    def before_load(
        module: Module,
        state: Any,
        prefix: str,
        _: Any,
        __: Any,
        missing: Any,
        unexpected: Any,
        ___: Any,
    ) -> None:
        if not prefix:
            loads.append(LoadRecord(module, set(map(id, state.values())), missing, unexpected))
            _fit(loads[-1], state)

    def on_new_module(parent: Module, name: str, module: Module | None) -> None:
        if module is not None and module not in handles and threading.get_ident() == thread:
            handles[module] = module.register_load_state_dict_pre_hook(before_load)

    with register_module_module_registration_hook(on_new_module):
        try:
            yield loads
        finally:
            for handle in handles.values():
                handle.remove()
