"""Calibrate Model (GGUF): gathers the importance of a MODEL's Linears while it samples.

It only reads each Linear's input, so the picture stays the same. What it has gathered lies in RAM.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import OrderedDict
from typing import Any

import comfy.patcher_extension
import torch
from comfy.model_patcher import ModelPatcher

from ..errors import GGUFError
from ..families.node_names import CALIBRATE_NODE, TITLES
from ..quantize.importance import Importance, with_inputs
from ..quantize.model import CPU
from ..storage.fingerprints import fingerprint
from . import host
from .saving.diffusion_model import prefix_in_file
from .saving.merged import as_it_was_built, weight_of

_KEY, _ATTACHMENT = "lazygguf", "lazygguf.calibration"
# torch.compile's wrapper has the module under this name.
_COMPILED = "_orig_mod."


def _linears(network: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the Linears by their weights' keys. ComfyUI's quantized ones are no nn.Linear."""
    return {
        f"{name}.weight".replace(_COMPILED, ""): layer
        for name, layer in network.named_modules()
        if "in_features" in vars(layer) and "weight" in layer._parameters
    }


class Gatherer:
    """The importance of one model, over all the runs so far. Its patcher's clones share it."""

    # The calls of all models together. A save node runs again when this has changed.
    all_calls = 0

    def __init__(self) -> None:
        self.importance: dict[str, Importance] = {}
        self.calls = 0
        self._lock = threading.Lock()  # With several GPUs, each has a thread.

    def _read_input(self, key: str, layer: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        # A pack may give a layer its input by name, or in a quantized form of its own.
        if inputs and type(inputs[0]) is torch.Tensor and inputs[0].is_floating_point():
            with self._lock:
                if found := with_inputs(self.importance.get(key), inputs[0]):
                    self.importance[key] = found

    def apply_model(self, executor: Any, *args: Any, **options: Any) -> Any:
        """Run one call of the model with the hooks in. Other clones share its layers."""
        base, read_input = executor.class_obj, torch.compiler.disable(self._read_input)
        prefix = prefix_in_file(base)
        with contextlib.ExitStack() as stack:
            for key, layer in _linears(base.diffusion_model).items():
                hook = functools.partial(read_input, prefix + key)
                stack.enter_context(layer.register_forward_pre_hook(hook))
            result = executor(*args, **options)
        self.calls += 1
        Gatherer.all_calls += 1
        return result


# ComfyUI drops a node's output when memory is short, or another workflow runs. So the latest
# gatherers are kept here: two, for the two models of a Wan 2.2 workflow.
_latest: OrderedDict[str, Gatherer] = OrderedDict()
_KEPT, _SAMPLED_WEIGHTS = 2, 3


def _identity(patcher: ModelPatcher) -> list[object]:
    """Return what tells a model with its LoRAs from any other: a row of some patched weights."""
    with as_it_was_built(patcher):
        keys = [f"diffusion_model.{key}" for key in _linears(patcher.model.diffusion_model)]
        patched = [key for key in keys if key in patcher.patches]
        sampled = [
            k for each in (keys, patched) for k in each[:: len(each) // _SAMPLED_WEIGHTS + 1]
        ]
        rows = [weight_of(patcher, key).rows(torch.tensor([0]), CPU) for key in sampled]
    return [keys, patched, rows]


def calibrating(patcher: ModelPatcher, label: str) -> ModelPatcher:
    """Return a clone that gathers importance. It goes on from the same model's with this label."""
    host.SAVING.require()
    host.CALIBRATING.require()
    identity = fingerprint([label, _identity(patcher)])
    gatherer = _latest.setdefault(identity, Gatherer())
    _latest.move_to_end(identity)
    while len(_latest) > _KEPT:
        _latest.popitem(last=False)
    clone, kind = patcher.clone(), comfy.patcher_extension.WrappersMP.APPLY_MODEL
    clone.remove_wrappers_with_key(kind, _KEY)
    clone.add_wrapper_with_key(kind, _KEY, gatherer.apply_model)
    clone.set_attachments(_ATTACHMENT, gatherer)
    return clone


def gatherer_of(patcher: ModelPatcher, title: str) -> Gatherer | None:
    """Return what a model has gathered, or None if it has not come through the node.

    `title` is that of the node that asks, which is refused if nothing has been gathered.
    """
    gatherer: Gatherer | None = patcher.get_attachment(_ATTACHMENT)
    if gatherer is None or gatherer.importance:
        return gatherer
    node = TITLES[CALIBRATE_NODE]
    if gatherer.calls:
        found = f"{node} has seen no layer's input in {gatherer.calls} calls of the model"
        raise GGUFError(title, found, "Sample without torch.compile and other packs' loaders.")
    remedy = "Mute this node and sample first, or connect the sampler's LATENT to its input after."
    raise GGUFError(title, f"nothing has been sampled with the model from {node} yet", remedy)
