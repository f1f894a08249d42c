"""Takes a module out of one of ComfyUI's models, or puts a stub in its place."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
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

    def modules(self) -> tuple[()]:
        """Have no modules. Dynamic VRAM asks this of each part that a model names."""
        return ()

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


def around_each_generation(
    root: Any, context: Callable[[Tensor], contextlib.AbstractContextManager[None]]
) -> None:
    """Run a language model's `generate` inside `context`, which gets the prompt's embeddings."""
    if not hasattr(root, "generate"):  # ACE-Step 1.5's models have only `logits`.
        return
    # A cycle would keep the model alive after ComfyUI has dropped it.
    weak_root, method, inner = weakref.ref(root), type(root).generate, vars(root).get("generate")

    def generate(embeds: Tensor, *args: object, **kwargs: object) -> object:
        with context(embeds):
            return (inner or functools.partial(method, weak_root()))(embeds, *args, **kwargs)

    root.generate = generate


def move_only_to_generate(root: Any, head: GGMLLayer) -> None:
    """Hide `head` from the patcher, and send it to the device for the length of each generation."""
    set_outside_module_tree(root, "model.lm_head", head)

    @contextlib.contextmanager
    def on_the_device(embeds: Tensor) -> Iterator[None]:
        stored = head.weight
        head.weight = Parameter(stored.to(embeds.device), requires_grad=False)
        try:
            yield
        finally:
            head.weight = stored

    around_each_generation(root, on_the_device)
