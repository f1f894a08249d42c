"""Has ComfyUI's patcher hand a packed weight's patches to its layer, and merge none of them.

ComfyUI has four ways to patch: merge into a resident weight, patch an offloaded one as it is cast
(`LowVramPatch`), patch and requantize with dynamic VRAM, and write hooks into the weight. None is
used for a packed weight. All else is left to ComfyUI's own patcher, legacy or dynamic.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import comfy.model_patcher
import comfy.patcher_extension
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from torch.nn import Module, Parameter

from ...dequant import dequantize_tensor
from ...families.node_names import SAVE_NODE, TITLES
from ...quant.tensor import is_quantized
from .. import host
from . import memory, self_check
from .lora import Patch, resizes, tensors_of
from .patched_layer import PatchedLayer

logger = logging.getLogger("lazygguf")


class PackedModelPatcher(ModelPatcher):
    """A mixin that precedes the patcher's class. Each method adds a step to ComfyUI's."""

    # Patches.

    def patch_weight_to_device(
        self,
        key: str,
        device_to: torch.device | None = None,
        inplace_update: bool = False,
        return_weight: bool = False,
        force_cast: bool = False,
        **options: Any,
    ) -> Any:
        """Give a packed weight's patches to its layer, and let ComfyUI merge into any other weight.

        With `return_weight`, ComfyUI merges into a dense copy of a packed weight too. Other packs
        also call this method, such as MultiGPU's DisTorch in place of `load`.
        """
        layer = _packed_layer(self, key)
        if layer is None or return_weight:
            # ComfyUI 0.8.0 has neither of these two.
            options |= {"return_weight": True} if return_weight else {}
            options |= {"force_cast": True} if force_cast else {}
            with _unmerged(self, key) if return_weight else contextlib.nullcontext():
                weight = super().patch_weight_to_device(key, device_to, inplace_update, **options)
            if layer is not None and is_quantized(weight):  # The patcher has no patch for it.
                return layer.convert_weight(weight)
            return weight
        _give_patches(self, layer)
        if device_to is not None and not layer.is_held_back and (key in self.patches or force_cast):
            if host.is_dynamic(self):  # It unloads such a weight by restoring the backup.
                backup = SimpleNamespace(weight=layer.weight, inplace_update=False)
                self.backup.setdefault(key, backup)
            layer.weight = Parameter(layer.weight.to(device_to), requires_grad=False)
        return None

    def unpatch_model(
        self, device_to: Any = None, unpatch_weights: bool = True, *args: Any, **options: Any
    ) -> None:
        super().unpatch_model(device_to, unpatch_weights, *args, **options)
        if unpatch_weights:
            for module in _patchable_modules(self):
                _remove_lowvram_patches(module)
                if isinstance(module, PatchedLayer):
                    module.set_patches(())

    def model_state_dict_for_saving(self, *args: Any, **options: Any) -> Any:
        """Warn that the stock save nodes, which call this, write dense weights."""
        message = "lazygguf: this node writes dense weights. For a file as small as the one that "
        logger.warning(message + "was loaded, use %s.", TITLES[SAVE_NODE])
        return super().model_state_dict_for_saving(*args, **options)

    # Hooks.

    def patch_hook_weight_to_device(
        self, hooks: Any, combined_patches: Any, key: str, *args: Any, **options: Any
    ) -> None:
        if _packed_layer(self, key) is None:
            super().patch_hook_weight_to_device(hooks, combined_patches, key, *args, **options)

    def patch_hooks(self, hooks: Any, *args: Any, **options: Any) -> None:
        super().patch_hooks(hooks, *args, **options)
        if hooks is None:
            return
        _require_what_it_uses(self)
        for key, patches in self.get_combined_hook_patches(hooks).items():
            if layer := _packed_layer(self, key):
                layer.set_hook_patches(patches)

    def unpatch_hooks(self, *args: Any, **options: Any) -> None:
        super().unpatch_hooks(*args, **options)
        for layer in _patched_layers(self):
            layer.set_hook_patches(())

    # Memory. A layer's patches count as a part of it, and a weight that is held back does not.

    def model_size(self) -> int:
        _require_what_it_uses(self)  # ComfyUI asks this first, and a patch's size needs its names.
        return super().model_size() + (host.MEMORY_ACCOUNTING.attempt(_extra_bytes, self) or 0)

    def _load_list(self, *args: Any, **options: Any) -> list[tuple[Any, ...]]:
        """Add each layer's patches to its size, and take off a weight that is held back.

        The legacy patcher and DisTorch choose the resident layers by these sizes.
        """
        entries = super()._load_list(*args, **options)
        if host.is_dynamic(self):
            return entries
        return host.MEMORY_ACCOUNTING.attempt(_resized, self, entries) or entries

    def loaded_size(self) -> int:
        """Add the resident patches to the dynamic patcher's size.

        The legacy patcher has counted the patches as it loaded them.
        """
        return super().loaded_size() + (_resident_bytes(self) if host.is_dynamic(self) else 0)

    def load(self, device_to: torch.device | None = None, *args: Any, **options: Any) -> None:
        _require_what_it_uses(self)
        if not host.is_dynamic(self):
            super().load(device_to, *args, **options)
        # MultiGPU's DualCLIPLoader loads to no device, which the dynamic patcher would refuse.
        elif device_to is not None:
            with memory.keeping_packed_weights_resident(self):
                super().load(device_to, *args, **options)
            # No self-check can run this patcher, so it is not trusted to have called us back.
            _patch_each_weight_once(self)

    def partially_load(
        self, device_to: torch.device, extra_memory: float = 0, *args: Any, **options: Any
    ) -> Any:
        """Load the model, and keep a resident one on its device if only its patches have changed.

        For new patches, the legacy patcher would unload the whole model and send it again.
        """
        if loaded := host.MEMORY_ACCOUNTING.attempt(_would_reload, self, device_to, extra_memory):
            # This restores the dense weights and moves nothing. The load replaces our patches.
            super().unpatch_model(None)
            extra_memory += loaded
        return super().partially_load(device_to, extra_memory, *args, **options)

    def partially_unload(
        self, device_to: Any, memory_to_free: float = 0, *args: Any, **options: Any
    ) -> int:
        before = _resident_bytes(self)
        freed = super().partially_unload(device_to, memory_to_free, *args, **options)
        if host.is_dynamic(self):
            # Else a layer that was evicted gives up its patches' tensors when it next runs.
            if freed < memory_to_free:
                for layer in _patched_layers(self):
                    layer.patch_copies.move_to(torch.device("cpu"))
            freed += before - _resident_bytes(self)
        if self.model.current_weight_patches_uuid == self.patches_uuid:
            _patch_each_weight_once(self)
        return freed

    def pin_weight_to_device(self, key: str, *args: Any, **options: Any) -> None:
        if is_quantized(comfy.utils.get_attr(self.model, key)):
            host.PINNING.attempt(memory.pin_packed_weight, self, key)
        else:
            super().pin_weight_to_device(key, *args, **options)


def _require_what_it_uses(patcher: ModelPatcher) -> None:
    """Refuse the patches that this ComfyUI would have us drop, or apply twice."""
    has_hooks = any(patcher.hook_patches.values())
    if patcher.patches or has_hooks:
        host.PATCHES.require()
    if has_hooks:
        host.HOOKS.require()


@contextlib.contextmanager
def _unmerged(patcher: ModelPatcher, key: str) -> Iterator[None]:
    """Put the unpatched backup of a weight in the model for the length of the block.

    The dynamic patcher merges into tiny weights at load, and would do so again to save them.
    """
    if key not in patcher.backup:
        yield
        return
    merged = comfy.utils.set_attr_param(patcher.model, key, patcher.backup[key].weight)
    try:
        yield
    finally:
        comfy.utils.set_attr(patcher.model, key, merged)


def _patchable_modules(patcher: ModelPatcher) -> Iterator[Any]:
    """Return the modules that have a `patch_key`, with ComfyUI's own norms and convolutions."""
    return (module for module in patcher.model.modules() if vars(module).get("patch_key"))


def _patched_layers(patcher: ModelPatcher) -> Iterator[PatchedLayer]:
    return (module for module in patcher.model.modules() if isinstance(module, PatchedLayer))


def _takes_patches(patcher: ModelPatcher, layer: Module) -> bool:
    """Say whether a layer has a packed weight whose patches it applies itself.

    A weight that a patch resizes is merged, because models read the new shape from it.
    """
    if not isinstance(layer, PatchedLayer) or not layer.patch_key or not is_quantized(layer.weight):
        return False
    return not resizes(patcher.patches.get(layer.patch_key, ()), layer.weight, layer.patch_key)


def _packed_layer(patcher: ModelPatcher, key: str) -> PatchedLayer | None:
    """Return the layer whose weight is `key`, if it applies that weight's patches itself."""
    path, _, name = key.rpartition(".")
    layer = functools.reduce(
        lambda at, part: getattr(at, part, None), path.split("."), patcher.model
    )
    return layer if name == "weight" and _takes_patches(patcher, layer) else None


def _patches_of_all_hooks(patcher: ModelPatcher, key: str) -> list[Patch]:
    return [patch for by_key in patcher.hook_patches.values() for patch in by_key.get(key, ())]


def _patch_bytes(patcher: ModelPatcher, key: str) -> int:
    patches = [*patcher.patches.get(key, ()), *_patches_of_all_hooks(patcher, key)]
    if not patches or (layer := _packed_layer(patcher, key)) is None or layer.is_held_back:
        return 0
    return sum(tensor.nbytes for tensor in tensors_of(patches))


def _held_back_bytes(layer: Module) -> int:
    if isinstance(layer, PatchedLayer) and layer.is_held_back and is_quantized(layer.weight):
        return layer.weight.nbytes
    return 0


def _extra_bytes(patcher: ModelPatcher) -> int:
    keys = set(patcher.patches).union(*patcher.hook_patches.values())
    patches = sum(_patch_bytes(patcher, key) for key in keys)
    return patches - sum(map(_held_back_bytes, _patched_layers(patcher)))


def _resized(patcher: ModelPatcher, entries: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    resized = []
    for *order, size, path, module, parameters in entries:
        size += _patch_bytes(patcher, f"{path}.weight") - _held_back_bytes(module)
        resized.append((*order, size, path, module, parameters))
    return resized


def _would_reload(patcher: ModelPatcher, device: torch.device, extra_memory: float) -> int:
    """Return the size of a resident model that would be sent again only for its patches, or 0."""
    model, loaded = patcher.model, patcher.model.model_loaded_weight_memory
    is_resident = loaded > 0 and not model.model_lowvram and model.device == device
    has_other_patches = model.current_weight_patches_uuid != patcher.patches_uuid
    would_reload = is_resident and has_other_patches and not host.is_dynamic(patcher)
    return loaded if would_reload and loaded + extra_memory > patcher.model_size() else 0


def _resident_bytes(patcher: ModelPatcher) -> int:
    return sum(layer.patch_copies.resident_bytes for layer in _patched_layers(patcher))


def _give_patches(patcher: ModelPatcher, layer: PatchedLayer) -> None:
    """Hand a layer its weight's patches, and remove ComfyUI's own means of applying them."""
    _require_what_it_uses(patcher)
    key = layer.patch_key
    layer.set_patches(patcher.patches.get(key, ()), _patches_of_all_hooks(patcher, key))
    _remove_lowvram_patches(layer, ("weight",))
    layer.weight_lowvram_function = None  # type: ignore[assignment]


def _remove_lowvram_patches(module: Any, names: tuple[str, ...] = ("weight", "bias")) -> None:
    for name in names:
        if (functions := getattr(module, f"{name}_function")) and not host.PATCHES.fault():
            others = [f for f in functions if not isinstance(f, comfy.model_patcher.LowVramPatch)]
            setattr(module, f"{name}_function", others)


def _patch_each_weight_once(patcher: ModelPatcher, *_: object) -> None:
    """See that each weight's patches are applied in exactly one way.

    Loading or evicting a part of the model can leave a dense weight unpatched, or patched twice.
    """
    for module in _patchable_modules(patcher):
        _remove_lowvram_patches(module)
        dense = ["weight", "bias"]
        if _takes_patches(patcher, module):
            _give_patches(patcher, module)
            dense.remove("weight")
        elif isinstance(module, PatchedLayer):
            module.set_patches(())
        for name in dense:
            key = module.patch_key.removesuffix("weight") + name
            is_patched = key in patcher.backup or getattr(module, f"{name}_lowvram_function", None)
            if key in patcher.patches and not is_patched:
                patch = comfy.model_patcher.LowVramPatch(key, patcher.patches)
                setattr(module, f"{name}_function", [patch, *getattr(module, f"{name}_function")])


@functools.cache
def _mixed_into(base: type) -> type:
    if issubclass(base, PackedModelPatcher):
        return base
    if base is ModelPatcher:
        return PackedModelPatcher
    return type(f"Packed{base.__name__}", (PackedModelPatcher, base), {})


def _on_clone(parent: ModelPatcher, patcher: ModelPatcher) -> None:
    # A clone is of its parent's class, unless ComfyUI makes a legacy one of a dynamic one.
    patcher.__class__ = _mixed_into(patcher.__class__)
    patcher.size = parent.size  # ComfyUI passed `model_size()`, which counts the parent's patches.
    if host.is_dynamic(parent) and not host.is_dynamic(patcher):
        memory.prepare_weight_memory(patcher)


def dequantize_for_stock_layers(patcher: ModelPatcher) -> None:
    """Dequantize the weights of the layers that cannot use packed ones.

    Dynamic VRAM assigns weights as they come, also to such layers.
    """
    for module in patcher.model.modules():
        if isinstance(module, PatchedLayer):
            continue
        for name, value in [*module._parameters.items(), *module._buffers.items()]:
            if is_quantized(value):
                dense = dequantize_tensor(value, getattr(module, f"{name}_comfy_model_dtype", None))
                if name in module._parameters:
                    dense = Parameter(dense, requires_grad=False)
                setattr(module, name, dense)
                patcher.size = 0


def as_packed_patcher(patcher: ModelPatcher) -> ModelPatcher:
    """Mix `PackedModelPatcher` into a freshly loaded patcher, and prepare its model.

    The patcher is changed in place, and its clones inherit the change.
    """
    host.PACKED_LAYERS.require()
    if host.is_dynamic(patcher) and host.DYNAMIC_VRAM.is_expected:
        host.DYNAMIC_VRAM.require()  # Only another pack, or a ComfyUI with no other, gives this.
    for path, module in patcher.model.named_modules():
        if hasattr(module, "weight_function"):
            module.patch_key = f"{path}.weight"
    dequantize_for_stock_layers(patcher)
    patcher.__class__ = _mixed_into(patcher.__class__)
    callbacks = comfy.patcher_extension.CallbacksMP
    if not patcher.get_callbacks(callbacks.ON_LOAD, "lazygguf"):
        patcher.add_callback_with_key(callbacks.ON_LOAD, "lazygguf", _patch_each_weight_once)
        patcher.add_callback_with_key(callbacks.ON_CLONE, "lazygguf", _on_clone)
    memory.prepare_weight_memory(patcher)
    return patcher


host.PACKED_LAYERS.self_check = functools.partial(self_check.loading, as_packed_patcher)
host.PATCHES.self_check = functools.partial(self_check.patches, as_packed_patcher)
host.HOOKS.self_check = functools.partial(self_check.hooks, as_packed_patcher)
host.LOW_RANK.self_check = self_check.low_rank
