"""Hooks on the `load_state_dict` calls that ComfyUI makes while it builds a model.

ComfyUI loads with strict=False, so a missing weight stays uninitialized. These hooks record the
missing keys so that we can raise. They also edit the state dict: a tensor that its writer squeezed
gets its shape back, and placeholders are taken out.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.hooks import RemovableHandle

from ...quant.tensor import StateDict
from ...weights.diffusion import restore_shape
from ...weights.text_encoder import is_placeholder
from ..feature import Feature
from ..layers import GGMLLayer

UNSEEN_LOAD = "it fills the model without load_state_dict, so missing weights would go unnoticed"


@dataclass
class LoadRecord:
    """One call of `root.load_state_dict`. torch fills the two lists as it goes."""

    root: Module
    tensor_ids: set[int]
    missing: list[str]
    unexpected: list[str]

    def took_from(self, state_dict: Mapping[str, Tensor]) -> bool:
        """Say whether this call was given any tensor of `state_dict`.

        ComfyUI renames keys, so the tensors themselves tell which file they came from.
        """
        return any(id(weight) in self.tensor_ids for weight in state_dict.values())


def load_of(model: Module, loads: list[LoadRecord], loader: Feature) -> LoadRecord:
    """Return all that was loaded into a model as one record, or refuse if no load was seen."""
    if not (own := [load for load in loads if load.root is model]):
        raise loader.refusal(UNSEEN_LOAD)
    return LoadRecord(
        model,
        {each for load in own for each in load.tensor_ids},
        [key for load in own for key in load.missing],
        [key for load in own for key in load.unexpected],
    )


class ShapeMismatch(Exception):
    def __init__(
        self, load: LoadRecord, key: str, found: tuple[int, ...], wanted: tuple[int, ...]
    ) -> None:
        model = type(load.root).__name__
        super().__init__(f"{key} has the shape {found}, where ComfyUI's {model} needs {wanted}")
        self.load = load


def _declared_shapes(root: Module, state_dict: StateDict) -> dict[str, tuple[int, ...]]:
    """Fit the model to the file's vocabulary, and return the shape that it wants for each key."""
    shapes = {key: tuple(value.shape) for key, value in root.state_dict(keep_vars=True).items()}
    for path, module in root.named_modules():
        if isinstance(module, GGMLLayer):
            key = f"{path}.weight".lstrip(".")
            if key in state_dict:
                module.fit_to_vocabulary(key, state_dict[key])
            shapes[key] = module.weight_shape
    return shapes


def _fit_to_model(load: LoadRecord, state_dict: StateDict) -> None:
    """Remove placeholders from the state dict, restore squeezed shapes, and refuse other shapes."""
    for key, shape in _declared_shapes(load.root, state_dict).items():
        if (weight := state_dict.get(key)) is None:
            continue
        # ComfyUI's own quantized formats store their weights in shapes of their own.
        is_comfy_quant = key.removesuffix("weight") + "comfy_quant" in state_dict
        if is_placeholder(weight):
            del state_dict[key]
        elif weight.shape != shape and not is_comfy_quant:
            if (restored := restore_shape(weight, shape)) is None:
                raise ShapeMismatch(load, key, tuple(weight.shape), shape)
            state_dict[key] = restored


@contextlib.contextmanager
def record_loads() -> Iterator[list[LoadRecord]]:
    """Yield a list that records each `load_state_dict` call within the block.

    ComfyUI has no hook for this, so each module that this thread builds gets one of torch's.
    """
    loads: list[LoadRecord] = []
    handles: dict[Module, RemovableHandle] = {}
    thread = threading.get_ident()

    def before_load(
        module: Module,
        state_dict: StateDict,
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if not prefix:
            load = LoadRecord(
                module, set(map(id, state_dict.values())), missing_keys, unexpected_keys
            )
            loads.append(load)
            _fit_to_model(load, state_dict)

    def on_new_module(parent: Module, name: str, module: Module | None) -> None:
        # A VAE or a ControlNet is no module's child.
        for each in (parent, module):
            if each is not None and each not in handles and threading.get_ident() == thread:
                handles[each] = each.register_load_state_dict_pre_hook(before_load)

    with register_module_module_registration_hook(on_new_module):
        try:
            yield loads
        finally:
            for handle in handles.values():
                handle.remove()
