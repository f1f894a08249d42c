"""ComfyUI's stacks of transformer layers, and what each of them is known to allow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.nn import Module, ModuleList


class TransformerTraits(NamedTuple):
    # The attribute that lists the layers, if the stack runs with a shorter list too.
    layers: str | None
    # Whether a masked position has no effect on any other.
    masks_padding: bool


# A class that is not listed, or a subclass of one that is, computes everything.
KNOWN_TRANSFORMERS = {
    "comfy.text_encoders.t5.T5Stack": TransformerTraits("block", masks_padding=True),
    "comfy.text_encoders.llama.Llama2_": TransformerTraits("layers", masks_padding=True),
    # Its linear attention carries a state through the padding.
    "comfy.text_encoders.qwen35.Qwen35Transformer": TransformerTraits(
        "layers", masks_padding=False
    ),
    # It finds the layers that share keys by their numbers. Its wrappers read all layers anyway.
    "comfy.text_encoders.gemma4.Gemma4Transformer": TransformerTraits(None, masks_padding=True),
}


class Transformer(NamedTuple):
    module: Module
    traits: TransformerTraits
    # ComfyUI's own, bound to the module.
    forward: Callable[..., Any]

    @property
    def layers(self) -> ModuleList:
        return getattr(self.module, self.traits.layers) if self.traits.layers else ModuleList()


def is_from_comfyui(method: object, package: str) -> bool:
    """False once another pack has replaced or wrapped it, and so may read more."""
    return getattr(method, "__globals__", {}).get("__name__", "").startswith(package)


def _has_forward_hooks(module: Module) -> bool:
    """Other packs take hidden states from a model with torch's hooks."""
    return any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())


def find_transformer(clip_model: Any) -> Transformer | None:
    """The stack in an `SDClipModel`, if it is a known one that no other pack has changed."""
    for module in clip_model.transformer.children():
        traits = KNOWN_TRANSFORMERS.get(f"{type(module).__module__}.{type(module).__name__}")
        if traits and is_from_comfyui(module.forward, "comfy.text_encoders"):
            if _has_forward_hooks(clip_model):
                return None
            return Transformer(module, traits, module.forward)
    return None


@contextlib.contextmanager
def temporary_attributes(module: Any, **attributes: object) -> Iterator[None]:
    """The module's code finds these for a while. Its submodules and state dict are unchanged."""
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
