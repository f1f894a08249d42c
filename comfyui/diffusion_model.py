"""Has ComfyUI detect and build a diffusion model from a GGUF file."""

from __future__ import annotations

import itertools
from typing import Any

import comfy.model_detection
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from ..container import GGUFFile, read_gguf
from ..convert import rows
from ..convert.read import map_weights
from ..dequant import dequantize_tensor
from ..errors import GGUFError, naming_lack_of_memory, some
from ..families import find_family
from ..families.detect import FileKind, contents_of, misplaced
from ..quant.tensor import pack_halves
from .layers import GGMLOps
from .load_hooks import ShapeMismatch, watch_loads
from .loading import Progress, dynamic_option, explained, log_load, summary
from .memory import as_loaded_by_comfyui
from .patcher import attach

# ComfyUI reads these weights' last axes to detect a model, before it can say what shape it wants.
_FIVE_AXES = ("patch_embedding.weight", "img_in.proj.weight")


def _from_diffusers(weights: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """ComfyUI's conversion of diffusers' names, which fuses Q, K and V into dense weights.

    It runs here on stand-ins that number the rows, and the real rows then follow as bytes.
    """
    keys = list(weights)
    numbered = {
        key: (number << 32) + torch.arange(len(weights[key]) if weights[key].ndim else 1)
        for number, key in enumerate(keys)
    }
    converted = comfy.model_detection.convert_diffusers_mmdit(numbered, "")
    if converted is None:
        return None
    fused = {}
    for key, numbers in converted.items():
        sources, counts = (numbers >> 32).unique_consecutive(return_counts=True)
        parts = []
        for source, index in zip(
            sources.tolist(), (numbers & 0xFFFFFFFF).split(counts.tolist()), strict=True
        ):
            weight = weights[keys[source]]
            unmoved = weight.ndim == 0 or torch.equal(index, torch.arange(len(weight)))
            parts.append(weight if unmoved else rows.take(weight, index))
        fused[key] = parts[0] if len(parts) == 1 else rows.join(parts)
    return fused


def _for_host(file: GGUFFile, metadata: dict[str, str]) -> dict[str, Tensor]:
    weights = map_weights(file)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(weights)
    weights = (
        comfy.utils.state_dict_prefix_replace(weights, {prefix: ""}, filter_keys=True) or weights
    )
    for key in (
        weights.keys() & _FIVE_AXES
    ):  # stable-diffusion.cpp merges the first two of five axes.
        weight, bias = weights[key], weights.get(key.removesuffix("weight") + "bias")
        if weight.ndim == 4 and bias is not None and len(weight) > len(bias):
            weights[key] = dequantize_tensor(weight).unflatten(0, (len(bias), -1))
    if (
        any(".to_q." in key for key in weights)
        and comfy.model_detection.detect_unet_config(weights, "", metadata) is None
    ):
        weights = _from_diffusers(weights) or weights
    return {
        key: pack_halves(weight) if weight.ndim == 2 else weight for key, weight in weights.items()
    }


def load_unet(
    path: str,
    dequant_dtype: Any = None,
    patch_dtype: Any = None,
    patch_on_device: bool | None = None,
    disable_dynamic: bool = False,
) -> Any:
    progress, file = Progress(3), read_gguf(path)
    contents = contents_of(file)
    if contents in (FileKind.PROJECTOR, FileKind.LORA, FileKind.VOCABULARY) or find_family(file):
        raise misplaced(path, contents, FileKind.DIFFUSION)
    metadata = {key: value for key, value in file.metadata.items() if isinstance(value, str)}
    progress.step()

    def explain(error: Exception) -> GGUFError:
        if isinstance(error, ShapeMismatch):
            return GGUFError(path, f"a weight is misshapen: {error}")
        if contents in (FileKind.ENCODER, FileKind.VAE):
            return misplaced(path, contents, FileKind.DIFFUSION)
        found = f"ComfyUI could not build a diffusion model from it ({summary(error)})"
        return GGUFError(path, found, "Check that the file is whole, and update ComfyUI.")

    comfy_loader = comfy.sd.load_diffusion_model_state_dict
    with explained(path, explain), watch_loads() as loads:
        weights = as_loaded_by_comfyui(_for_host(file, metadata), path)
        progress.step()
        options = {"custom_operations": GGMLOps(dequant_dtype, patch_dtype)}
        patcher = comfy_loader(
            weights,
            model_options=options,
            metadata=metadata,
            **dynamic_option(comfy_loader, disable_dynamic),
        )
        if patcher is None:
            raise LookupError("it recognises no model by these tensors")
    # A buffer has a value of the model's own. A parameter has only what was in memory.
    missing = (
        set(load.missing) - dict(load.root.named_buffers()).keys()
        for load in loads
        if load.root is patcher.model.diffusion_model
    )
    if absent := sorted(itertools.chain(*missing)):
        raise GGUFError(
            path, f"this {type(patcher.model).__name__} file is missing the weights {some(absent)}"
        )
    patcher.patch_on_device = bool(patch_on_device)
    patcher.cached_patcher_init = (load_unet, (path, dequant_dtype, patch_dtype, patch_on_device))
    dtype = (
        torch.float32
        if patcher.load_device.type == "cpu"
        else patcher.model.manual_cast_dtype or patcher.model.get_dtype()
    )
    log_load(file, type(patcher.model).__name__, patcher.load_device, dtype)
    progress.step()
    with naming_lack_of_memory(path):
        return attach(patcher)
