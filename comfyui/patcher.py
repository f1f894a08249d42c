"""Makes ComfyUI's stock patcher leave packed weights packed under a LoRA.

ComfyUI has three ways to patch: merge into a resident layer, patch an offloaded one as it is cast
(`LowVramPatch`), and, with dynamic VRAM, patch and requantize. After each load, `bind_patches`
replaces all three by a `WeightPatches` on a new parameter over the same bytes. The old parameter is
in the patcher's backup, so `ModelPatcher.unpatch_model` takes the patches away again.
"""

from __future__ import annotations

from types import SimpleNamespace

from comfy.model_patcher import LowVramPatch, ModelPatcher
from comfy.ops import CastWeightBiasOp
from comfy.patcher_extension import CallbacksMP
from torch.nn import Parameter

from ..dequant import dequantize_tensor
from ..quant.tensor import is_quantized, with_params
from . import memory
from .layers import GGMLLayer
from .lora import WeightPatches, option_dtype, patches_of


def _patches_on_device(patcher: ModelPatcher) -> bool:
    """Loaders set this on their patcher, other packs' too. A clone has it through its parents."""
    while patcher is not None and not hasattr(patcher, "patch_on_device"):
        patcher = patcher.parent
    return bool(patcher and patcher.patch_on_device)


def _bind_weight(patcher: ModelPatcher, layer: GGMLLayer, key: str) -> None:
    weight = layer.weight
    patches, bound = patcher.patches.get(key), patches_of(weight)
    layer.weight_function = [f for f in layer.weight_function if not isinstance(f, LowVramPatch)]
    layer.weight_lowvram_function = None
    if patches:
        patcher.backup.setdefault(key, SimpleNamespace(weight=weight, inplace_update=False))
        if bound is not None and bound.patches is patches:
            return
        storage_device = patcher.load_device if _patches_on_device(patcher) else None
        bound = WeightPatches(
            key, patches, tuple(weight.shape), option_dtype(layer.patch_dtype), storage_device
        )
        layer.weight = Parameter(with_params(weight, patches=bound), requires_grad=False)
    elif bound is not None:
        layer.weight = Parameter(with_params(weight, patches=None), requires_grad=False)


def _apply_once(patcher: ModelPatcher, layer: CastWeightBiasOp, name: str) -> None:
    """A partial load after other loads can leave a dense weight unpatched, or patched twice."""
    key = layer.patch_key.removesuffix("weight") + name
    if key in patcher.patches:
        functions = [
            f for f in getattr(layer, f"{name}_function") if not isinstance(f, LowVramPatch)
        ]
        if key not in patcher.backup and getattr(layer, f"{name}_lowvram_function", None) is None:
            functions.insert(0, LowVramPatch(key, patcher.patches))
        setattr(layer, f"{name}_function", functions)


def bind_patches(patcher: ModelPatcher, *_: object) -> None:
    for layer in patcher.model.modules():
        if vars(layer).get("patch_key"):
            if is_quantized(getattr(layer, "weight", None)):
                _bind_weight(patcher, layer, layer.patch_key)
            else:
                _apply_once(patcher, layer, "weight")
            _apply_once(patcher, layer, "bias")


def attach(patcher: ModelPatcher) -> ModelPatcher:
    """Prepare a freshly loaded patcher. Its clones inherit this."""
    for path, module in patcher.model.named_modules():
        if hasattr(module, "weight_function"):
            module.patch_key = f"{path}.weight"
        if isinstance(module, GGMLLayer):
            continue
        # Dynamic VRAM assigns weights as they come, also to layers that cannot use packed ones.
        for name, value in [*module._parameters.items(), *module._buffers.items()]:
            if is_quantized(value):
                dense = dequantize_tensor(value, getattr(module, f"{name}_comfy_model_dtype", None))
                if name in module._parameters:
                    dense = Parameter(dense, requires_grad=False)
                setattr(module, name, dense)
                patcher.size = 0
    if not patcher.get_callbacks(CallbacksMP.ON_LOAD, "lazygguf"):
        patcher.add_callback_with_key(CallbacksMP.ON_LOAD, "lazygguf", bind_patches)
    memory.attach(patcher)
    return patcher
