"""ComfyUI's transformers, and what each of them is known to allow.

Here a transformer is the module that runs the layers, such as `T5Stack` or `Llama2_`. It is a child
of `SDClipModel.transformer`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module, ModuleList


class TransformerTraits(NamedTuple):
    # The attribute that lists the layers, if the transformer runs with a shorter list too.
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
    # It finds the layers that share keys by their numbers. All its layers are read anyway.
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
    """Say whether `method` is defined in this package of ComfyUI's.

    It is not once another pack has replaced or wrapped it, and so may read more.
    """
    return getattr(method, "__globals__", {}).get("__name__", "").startswith(package)


def _has_forward_hooks(module: Module) -> bool:
    """Say whether any submodule has a hook of torch's, by which other packs take hidden states."""
    return any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())


def find_transformer(clip_model: Any) -> Transformer | None:
    """Return an `SDClipModel`'s transformer, if it is known and no other pack has changed it."""
    for module in clip_model.transformer.children():
        traits = KNOWN_TRANSFORMERS.get(f"{type(module).__module__}.{type(module).__name__}")
        if traits and is_from_comfyui(module.forward, "comfy.text_encoders"):
            if _has_forward_hooks(clip_model):
                return None
            return Transformer(module, traits, module.forward)
    return None
