"""Has ComfyUI detect and build a ControlNet, as `comfy.controlnet.load_controlnet` does."""

from __future__ import annotations

import functools
from typing import Any

import comfy.controlnet
import comfy.model_management
import comfy.ops
import torch
from comfy.model_patcher import ModelPatcher
from torch.nn import Module

from ...container import GGUFFile, read_gguf
from ...dequant import dequantize_tensor
from ...errors import naming_lack_of_memory
from ...families import controlnet_names
from ...families.detect import FileKind, IdentifiedFile, identify, misplaced
from ...quant.int8.layers import set_matmul
from ...quant.matmuls import EXACT
from ...quant.tensor import StateDict
from ...weights.diffusion import read_diffusion_weights
from ...weights.read import check_packed_tensors, map_tensors
from .. import host
from ..layers import GGMLOps
from ..loading.comfy_quants import require_formats
from ..loading.load_hooks import load_of, record_loads
from ..loading.patcher_choice import dynamic_option
from ..loading.reporting import could_not_build, log_load, wrap_errors
from ..loading.unexpected_keys import check_unexpected_keys, names_outside
from ..patching.memory import as_loaded_by_comfyui
from ..patching.patcher import as_packed_patcher
from .diffusers_names import from_diffusers
from .missing_keys import check_missing_keys

_REMEDY = "Update ComfyUI if the ControlNet is new, or else use another conversion of it."


def _with_matrices_converted(weights: StateDict) -> StateDict:
    """Convert the matrices of a Flux or SD3 ControlNet from diffusers' format ahead of ComfyUI.

    ComfyUI always converts those itself, which would dequantize them. It then adds the keys that
    it did not take. So it gets stand-ins without memory to convert, and the result beside them.
    """
    if "controlnet_blocks.0.weight" not in weights:
        return weights
    converted, untaken = from_diffusers(weights)
    if converted is weights:
        return weights
    stand_ins = {
        key: torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        for key, weight in weights.items()
        if weight.ndim == 2 and key not in untaken
    }
    return weights | stand_ins | {key: w for key, w in converted.items() if w.ndim == 2}


def _read_state_dict(file: GGUFFile, prefix: str) -> StateDict:
    weights = read_diffusion_weights(file, map_tensors(file), prefix)
    require_formats(file.path, weights)
    if "lora_controlnet" in weights:  # ComfyUI puts these into layers of its own as it samples.
        return {key: dequantize_tensor(weight).clone() for key, weight in weights.items()}
    check_packed_tensors(weight for weight in weights.values() if weight.ndim != 2)
    return _with_matrices_converted(as_loaded_by_comfyui(weights, file.path))


def _model_options(file: GGUFFile, state_dict: StateDict) -> dict[str, Any]:
    operations = GGMLOps()
    operations.Linear.full_precision_mm = False
    options: dict[str, Any] = {
        "custom_operations": operations,
        "global_average_pooling": controlnet_names.pools_globally(file),
    }
    # Qwen-Image Fun would take the dtype of its weights, which a packed one does not tell.
    if "control_img_in.weight" in state_dict:
        dtypes = [torch.bfloat16, torch.float32]
        options["dtype"] = comfy.model_management.unet_dtype(None, -1, dtypes)
    return options


def _leave_to_the_diffusion_model(model: Module) -> str:
    """Prepare the module of an SD3.5 ControlNet that gets the diffusion model's weights.

    ComfyUI fills it once the patcher has loaded it, so it needs stock layers. Return its prefix.
    """
    if not model.double_y_emb:
        return "x_embedder."
    layers = model.get_submodule("orig_y_embedder.mlp")
    for name, layer in list(layers.named_children()):
        if isinstance(layer, GGMLOps.Linear):
            sizes = (layer.in_features, layer.out_features)
            setattr(layers, name, comfy.ops.manual_cast.Linear(*sizes, **layer.factory_kwargs))
    return "orig_y_embedder."


def _keep_packed(control: comfy.controlnet.ControlNet) -> None:
    patcher = control.control_model_wrapped
    if any(weight.is_meta for weight in patcher.model.parameters()):
        raise host.CONTROLNETS.refusal("it has loaded the stand-ins of diffusers' weights")
    if host.is_dynamic(patcher) and dynamic_option(disable_dynamic=False):
        patcher = ModelPatcher(patcher.model, patcher.load_device, patcher.offload_device)
    control.control_model_wrapped = as_packed_patcher(patcher)


def build_controlnet(
    identified: IdentifiedFile,
) -> tuple[comfy.controlnet.ControlBase, Module | None, list[str]]:
    """Build and check the ControlNet. Return it, its model and the modules that the file lacks.

    A Control-LoRA has no model until it samples.
    """
    host.require_loader(host.CONTROLNETS)
    file, kind, path = identified.file, identified.kind, identified.file.path
    known_prefix = controlnet_names.controlnet_prefix(file.tensors)
    if known_prefix is None and kind not in (FileKind.CONTROLNET, FileKind.UNKNOWN):
        raise misplaced(path, kind, FileKind.CONTROLNET)
    prefix = known_prefix or ""
    controlnet_names.refuse_differences(path, file.tensors)

    explain = functools.partial(could_not_build, path, "ControlNet", _REMEDY)
    with wrap_errors(path, explain), record_loads() as loads:
        state_dict = _read_state_dict(file, prefix)
        options = _model_options(file, state_dict)
        control = comfy.controlnet.load_controlnet_state_dict(state_dict, model_options=options)
    if control is None:
        raise controlnet_names.undetected_controlnet(path)
    if isinstance(control, comfy.controlnet.ControlLora):
        return control, None, []
    is_adapter = isinstance(control, comfy.controlnet.T2IAdapter)
    model = control.t2i_model if is_adapter else control.control_model
    load = load_of(model, loads, host.CONTROLNETS)
    # ComfyUI has taken the keys that it converted out of the state dict.
    untaken = [key for key, weight in state_dict.items() if id(weight) not in load.tensor_ids]
    check_unexpected_keys(path, [*load.unexpected, *untaken, *names_outside(identified, prefix)])
    missing = set(load.missing)
    if isinstance(control, comfy.controlnet.ControlNetSD35):
        filled_later = _leave_to_the_diffusion_model(model)
        missing = {key for key in missing if not key.startswith(filled_later)}
    absent = check_missing_keys(path, model, "ControlNet", missing)
    if not is_adapter:
        with naming_lack_of_memory(path):
            _keep_packed(control)
    return control, model, absent


def load_controlnet(path: str, matmul: str = EXACT) -> comfy.controlnet.ControlBase:
    identified = identify(read_gguf(path))
    control, model, _ = build_controlnet(identified)
    if model is not None and isinstance(control, comfy.controlnet.ControlNet):
        dtype = control.manual_cast_dtype or control.control_model.dtype
        set_matmul(model, host.usable_matmul(matmul), control.load_device, dtype)
        log_load(identified.file, type(model).__name__, control.load_device, dtype)
    return control
