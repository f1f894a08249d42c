"""Fits weights in a read-only map to the ways in which ComfyUI's two patchers use memory.

The dynamic patcher never writes to a weight, and can read it straight from its file. The legacy
one writes hook LoRAs into dense weights, and pins offloaded weights where they lie.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import comfy.utils
import psutil
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import Tensor
from torch.nn import Parameter

from ..quant import mapped
from ..quant.tensor import StateDict, is_quantized, packed_bytes
from .layers import GGMLOps

# Pinning leaves this much RAM free, as the dynamic patcher's own pinning does.
_SPARE_RAM = 2 << 30


def _memory_management(name: str) -> Any:
    """A name in `comfy.memory_management`, or None. Old releases lack the whole module."""
    return getattr(sys.modules.get("comfy.memory_management"), name, None)


def as_loaded_by_comfyui(weights: StateDict, path: str) -> StateDict:
    """Make a state dict like one from `comfy.utils.load_torch_file`."""
    # Without dynamic VRAM, ComfyUI's key conversions write into the tensors that they are given.
    if not _memory_management("aimdo_enabled"):
        weights = mapped.writable(weights)
    # From ComfyUI 0.42, this tells it whether the disk is so fast that no copy in RAM is needed.
    real_path = os.path.realpath(path)
    for weight in weights.values():
        weight.untyped_storage()._comfy_source_path = real_path  # type: ignore[attr-defined]
    return weights


def is_dynamic(patcher: ModelPatcher) -> bool:
    return hasattr(patcher, "is_dynamic") and patcher.is_dynamic()


def _weights(patcher: ModelPatcher) -> Iterator[Tensor]:
    """All but those in ComfyUI's own quantized formats, which never come from our map."""
    for weight in itertools.chain(patcher.model.parameters(), patcher.model.buffers()):
        if is_quantized(weight) or type(weight) in (Tensor, Parameter):
            yield weight


def _allow_reading_from_the_file(patcher: ModelPatcher) -> None:
    """As `comfy.utils.load_safetensors`. Else the map and ComfyUI's pinned copy both fill RAM."""
    file_slice = _memory_management("TensorFileSlice")
    if file_slice is None:
        return
    for weight in _weights(patcher):
        data = packed_bytes(weight) if is_quantized(weight) else weight
        if mapped.is_mapped(data) and (extent := mapped.extent_of(data)):
            if data.untyped_storage().nbytes() != data.nbytes:  # Such as the K of a fused QKV.
                mapped.replace_storage(data, extent.tensor_like(data))
            # Until May 2026 ComfyUI wanted the loading thread's id where it now wants a lock.
            guard = extent.file.lock if "lock" in file_slice._fields else threading.get_ident()
            where = file_slice(extent.file.handle, guard, extent.offset, extent.nbytes)
            data.untyped_storage()._comfy_tensor_file_slice = where  # type: ignore[attr-defined]


def _give_dense_weights_own_memory(patcher: ModelPatcher) -> None:
    """A legacy patcher mostly has copies, but not of GPT-OSS, nor if a dynamic one made it."""
    for weight in _weights(patcher):
        if not is_quantized(weight):
            mapped.give_own_memory(weight)


def _has_room_to_pin(nbytes: int) -> bool:
    management = comfy.model_management
    return (
        management.TOTAL_PINNED_MEMORY + nbytes <= management.MAX_PINNED_MEMORY
        and nbytes + _SPARE_RAM <= psutil.virtual_memory().available
    )


def _pin_weight_to_device(patcher: ModelPatcher, key: str) -> None:
    """For the legacy patcher's method of this name. An unpinned weight streams from the map."""
    weight = comfy.utils.get_attr(patcher.model, key)
    if not is_quantized(weight):
        patcher.__class__.pin_weight_to_device(patcher, key)
        return
    layer, data = patcher.model.get_submodule(key.rpartition(".")[0]), packed_bytes(weight)
    # A table sends only the rows asked for, so pinning all of it would gain nothing.
    if isinstance(layer, GGMLOps.Embedding) or not _has_room_to_pin(data.nbytes):
        return
    mapped.record_source(data, mapped.extent_of(data))
    mapped.give_own_memory(data)
    # ComfyUI 0.8.0 pins a parameter, but not a plain tensor.
    if comfy.model_management.pin_memory(Parameter(data, requires_grad=False)):
        patcher.pinned.add(key)


def _on_clone(parent: ModelPatcher | None, patcher: ModelPatcher) -> None:
    if is_dynamic(patcher):
        return
    if parent is None or is_dynamic(parent):
        _give_dense_weights_own_memory(patcher)
    # Weakly, because ComfyUI counts on a patcher's being freed as soon as it is dropped.
    patcher.pin_weight_to_device = functools.partial(_pin_weight_to_device, weakref.proxy(patcher))


def attach(patcher: ModelPatcher) -> None:
    """Prepare a freshly loaded patcher. Its clones inherit this."""
    if is_dynamic(patcher):
        _allow_reading_from_the_file(patcher)
    _on_clone(None, patcher)
    if not patcher.get_callbacks(CallbacksMP.ON_CLONE, "lazygguf"):
        patcher.add_callback_with_key(CallbacksMP.ON_CLONE, "lazygguf", _on_clone)
