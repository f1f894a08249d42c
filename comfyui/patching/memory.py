"""Fits weights in a read-only map to the ways in which ComfyUI's two patchers use memory.

The dynamic patcher never writes to a weight, and can read it straight from its file. The legacy
one writes hook LoRAs into dense weights, and pins offloaded weights where they lie.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pkgutil
import weakref
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import comfy.utils
from comfy.model_patcher import ModelPatcher
from comfy_kitchen.tensor.base import QuantizedTensor
from torch import Tensor
from torch.nn import Parameter

from ...quant import mapped
from ...quant.tensor import StateDict, is_quantized, packed_bytes
from .. import host
from ..layers import GGMLLayer, GGMLOps
from .patch_copies import has_room_to_pin, pin

# aimdo's own handle to each mapped file, which stays open for as long as that does.
_aimdo_files: weakref.WeakKeyDictionary[mapped.MappedFile, Any] = weakref.WeakKeyDictionary()


def as_loaded_by_comfyui(weights: StateDict, path: str) -> StateDict:
    """Make a state dict like one from `comfy.utils.load_torch_file`."""
    # Without dynamic VRAM, ComfyUI's key conversions write into the tensors that they are given.
    if not host.uses_dynamic_vram():
        weights = mapped.writable(weights)
    # This lets ComfyUI 0.42 find out whether the disk is so fast that it needs no copy in RAM.
    real_path = os.path.realpath(path)
    for weight in weights.values():
        weight.untyped_storage()._comfy_source_path = real_path  # type: ignore[attr-defined]
    return weights


def _weights(patcher: ModelPatcher) -> Iterator[Tensor]:
    for weight in itertools.chain(patcher.model.parameters(), patcher.model.buffers()):
        if isinstance(weight, QuantizedTensor) or type(weight) in (Tensor, Parameter):
            yield weight


def _handle_for_aimdo(file: mapped.MappedFile) -> Any:
    """Return a handle that aimdo has opened, or ours if the name no longer leads to that file.

    On Windows its threads would take turns at ours, which lacks FILE_FLAG_OVERLAPPED.
    """
    if file not in _aimdo_files:
        try:
            opened = pkgutil.resolve_name("comfy_aimdo.model_mmap:ModelMMAP")(file.path)
            is_the_same = os.path.samestat(os.stat(file.path), os.fstat(file.handle.fileno()))
        except (OSError, RuntimeError):
            is_the_same = False
        _aimdo_files[file] = opened if is_the_same else None
    return file.handle if _aimdo_files[file] is None else _aimdo_files[file].get_file_handle()


def _allow_reading_from_the_file(patcher: ModelPatcher) -> None:
    """Tell dynamic VRAM where each mapped weight lies in its file, so that it reads from there.

    This mirrors `comfy.utils.load_safetensors`. Else the map and ComfyUI's pinned copy both fill
    RAM.
    """
    file_slice = pkgutil.resolve_name("comfy.memory_management:TensorFileSlice")
    for weight in _weights(patcher):
        data = packed_bytes(weight) if isinstance(weight, QuantizedTensor) else weight
        if mapped.is_mapped(data) and (extent := mapped.extent_of(data)):
            if data.untyped_storage().nbytes() != data.nbytes:  # Such as the K of a fused QKV.
                mapped.replace_storage(data, extent.tensor_like(data))
            file, offset, size = extent
            handle = _handle_for_aimdo(file)
            where = file_slice(file_ref=handle, lock=file.lock, offset=offset, size=size)
            data.untyped_storage()._comfy_tensor_file_slice = where  # type: ignore[attr-defined]


def _give_dense_weights_own_memory(patcher: ModelPatcher) -> None:
    """Copy each dense weight that is still mapped, so that the legacy patcher can write to it.

    ComfyUI has copied most of them as it loaded. It has not for GPT-OSS, nor for a model that was
    loaded for a dynamic patcher.
    """
    for weight in _weights(patcher):
        if not isinstance(weight, QuantizedTensor):
            mapped.give_own_memory(weight)


def prepare_weight_memory(patcher: ModelPatcher) -> None:
    """Fit the mapped weights to the patcher, for a model that is new to that kind of patcher."""
    if host.is_dynamic(patcher):
        host.FILE_READS.attempt(_allow_reading_from_the_file, patcher)
    else:
        _give_dense_weights_own_memory(patcher)


def pin_packed_weight(patcher: ModelPatcher, key: str) -> None:
    """Copy a packed weight out of the map and pin it, if it will be sent and there is room.

    This is for the legacy patcher's `pin_weight_to_device`. An unpinned weight streams from the
    map.
    """
    layer = comfy.utils.get_attr(patcher.model, key.rpartition(".")[0])
    data = packed_bytes(comfy.utils.get_attr(patcher.model, key))
    # An embedding sends only the rows asked for, so pinning all of it would gain nothing.
    is_sent = not isinstance(layer, GGMLOps.Embedding) and not getattr(layer, "is_held_back", False)
    if not is_sent or not has_room_to_pin(data.nbytes):
        return
    mapped.record_source(data, mapped.extent_of(data))
    mapped.give_own_memory(data)
    if pin(data):
        patcher.pinned.add(key)
        # The patcher unpins what the layer holds by then, and a node may have replaced that.
        weakref.finalize(data, _unpin_if_pinned, data.detach()).atexit = False


def _unpin_if_pinned(data: Tensor) -> None:
    """Unpin memory before it is freed, or CUDA would refuse to pin whatever gets it next."""
    if data.data_ptr() in comfy.model_management.PINNED_MEMORY:
        comfy.model_management.unpin_memory(data)


@contextlib.contextmanager
def keeping_packed_weights_resident(patcher: ModelPatcher) -> Iterator[None]:
    """Keep packed weights resident across the dynamic patcher's `load`.

    That marks every layer as stale if a patch changed, because it merges patches into what is
    resident. But packed bytes stay as they were, so only a layer whose bias is or was patched has
    to be sent again.
    """

    def is_pristine(layer: Any) -> bool:
        has_bias_patch = vars(layer).get("bias_lowvram_function") is not None
        has_view = "_v" in vars(layer) and is_quantized(vars(layer).get("_v_weight"))
        return has_view and is_quantized(layer.weight) and not has_bias_patch

    modules = patcher.model.modules() if host.KEPT_SIGNATURES.works() else ()
    layers = [module for module in modules if isinstance(module, GGMLLayer)]
    signatures = {layer: layer._v_signature for layer in layers if is_pristine(layer)}
    yield
    for layer, signature in signatures.items():
        if is_pristine(layer):
            layer._v_signature = signature
