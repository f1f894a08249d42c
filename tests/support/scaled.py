"""A small Flux with scales beside its weights: scaled fp8, and ComfyUI's integer formats."""

import json

import comfy.quant_ops
import torch

from .diffusion import weights_of
from .files import Model
from .versions import comfyui_lacks

FLUX = weights_of("flux")
LINEARS = [key for key, weight in FLUX.items() if "_blocks." in key and weight.ndim == 2]


def as_bytes(note):
    return torch.tensor(list(json.dumps(note).encode()), dtype=torch.uint8)


def unscaled(weights, keys, qtype, name="scale_weight", per_row=False):
    """As a converter leaves a scaled fp8 model, and the weights that the file stands for."""
    model, scales = Model.of(weights), {}
    for key in keys:
        largest = weights[key].abs().amax(1, keepdim=True) if per_row else weights[key].abs().max()
        scales[key] = largest / 448
        model.tensors[key] = (weights[key] / scales[key]).to(torch.float8_e4m3fn).float().numpy()
    dense = model.quantized(qtype).dense()
    for key, scale in scales.items():
        dense[key] = dense[key] * scale
        model.tensors[key.removesuffix("weight") + name] = scale.flatten().numpy()
        model.tensors[key.removesuffix("weight") + "scale_input"] = torch.ones(1).numpy()
    model.tensors["scaled_fp8"] = torch.zeros(2).numpy()
    return model, dense


def in_comfy_format(name, ours, theirs, **options):
    """A file with molbal's note `ours`, and the state dict of a safetensors file with `theirs`."""
    if name not in comfy.quant_ops.QUANT_ALGOS:
        comfyui_lacks(name)
    layout = comfy.quant_ops.get_layout_class(
        comfy.quant_ops.QUANT_ALGOS[name]["comfy_tensor_layout"]
    )
    model, stock = Model.of(FLUX, "flux"), dict(FLUX)
    for key in LINEARS:
        stock[key], params = layout.quantize(FLUX[key], **options)
        stock[key + "_scale"] = params.scale
        stock[key.removesuffix("weight") + "comfy_quant"] = as_bytes(theirs)
        model.tensors |= {key: stock[key].numpy(), key + "_scale": params.scale.numpy()}
        model.metadata[f"comfy.gguf.quant.{key}"] = json.dumps(ours)
    return model, stock


INT8 = {"format": "int8_tensorwise"}
ROTATED = INT8 | {"convrot": True, "convrot_groupsize": 64}
FORMATS = {
    "int8": ("int8_tensorwise", INT8, INT8, dict(per_channel=True)),
    "Q8_CR": (
        "int8_tensorwise",
        ROTATED | {"weight_rotated": True},
        ROTATED,
        dict(per_channel=True, convrot=True, convrot_groupsize=64),
    ),
    "noted-but-not-rotated": ("int8_tensorwise", ROTATED, INT8, dict(per_channel=True)),
    "Q4_CR": (
        "convrot_w4a4",
        {"format": "int4_cr", "backing": "w4a4"},
        {"format": "convrot_w4a4"},
        {},
    ),
}
