"""Takes a module out of one of ComfyUI's models, or puts a stub in its place."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import Module, Parameter

from ...errors import GGUFError
from ..layers import GGMLLayer


class Stub:
    """Stands in for a module that the file lacks, and raises an error if the module is used."""

    def __init__(self, path: str, found: str, remedy: str) -> None:
        self.message = (path, found, remedy)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise GGUFError(*self.message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self()


def set_outside_module_tree(root: Module, path: str, value: object) -> None:
    """Set the attribute at `path` to `value`, without making that a submodule.

    The model's code still finds `value`, but the patcher neither sizes nor moves it.
    """
    parent, _, name = path.rpartition(".")
    owner = root.get_submodule(parent)
    if name in owner._modules:
        delattr(owner, name)
    object.__setattr__(owner, name, value)


def move_only_to_generate(root: Any, head: GGMLLayer) -> None:
    """Hide `head` from the patcher, and send it to the device for the length of each generation."""
    set_outside_module_tree(root, "model.lm_head", head)
    # A cycle would keep the model alive after ComfyUI has dropped it.
    weak_root, unwrapped = weakref.ref(root), type(root).generate

    def generate(embeds: Tensor, *args: object, **kwargs: object) -> object:
        stored = head.weight
        head.weight = Parameter(stored.to(embeds.device), requires_grad=False)
        try:
            return unwrapped(weak_root(), embeds, *args, **kwargs)
        finally:
            head.weight = stored

    root.generate = generate
