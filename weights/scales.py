"""Scales that a file with original names keeps beside its weights.

A conversion of a scaled fp8 model may still have them, and they are multiplied in. Integer weights,
as in the Q8_CR and Q4_CR of molbal's fork, are in one of ComfyUI's own formats. They are given the
keys that they would have in a safetensors file.
"""

from __future__ import annotations

import json
import logging
import re
from typing import Any

import torch
from torch import Tensor

from ..container import GGUFMetadata
from ..dequant import dequantize_tensor
from ..errors import GGUFError, brief, printable
from ..quant.params import RowFactors
from ..quant.tensor import StateDict, has_plain_rows, pack_floats, with_params
from . import rows

logger = logging.getLogger("lazygguf")

USE_A_GGML_TYPE = "Use a file in one of ggml's own types, such as Q8_0 or Q4_K_M."

_SCALES = ("weight_scale", "scale_weight")

# These only serve to quantize a layer's input, which is not done here.
_INPUT_SCALES = ("input_scale", "scale_input")

# The largest value of fp8 (E4M3). A scale maps a weight's largest value to this or less.
_FP8_MAX = 448

# Without such a tensor, the weight beside it has other values.
PART_OF_A_WEIGHT = re.compile(
    r"(^|\.)(weight[_.]\w.*|scale_weight|pre_quant_scale|comfy_quant|qweight|qzeros|scales)$"
)

# A `comfy_quant` config: a layer's format and its options.
QuantConfig = dict[str, Any]


def read_comfy_quant_config(data: Tensor) -> QuantConfig:
    """Parse a `comfy_quant` tensor, whose bytes writers store as numbers of any type."""
    return json.loads(bytes(dequantize_tensor(data).flatten().long().to(torch.uint8).tolist()))


def apply_scales(file: GGUFMetadata, weights: StateDict, prefix: str = "") -> StateDict:
    """Multiply the scales into their weights. `prefix` has been taken off the file's names."""
    weights, scales = separate_scales(file, weights, prefix)
    return weights | {key: _scaled(weights[key], scales[key]) for key in scales}


def separate_scales(
    file: GGUFMetadata, weights: StateDict, prefix: str = ""
) -> tuple[StateDict, StateDict]:
    """Return the weights, and under the same keys the scales that are still to multiply them."""
    weights = {key: weight for key, weight in weights.items() if not key.endswith("scaled_fp8")}
    configs, scales = _take_quant_configs(file, weights, prefix), {}
    for layer in [key.removesuffix("weight") for key in weights if key.endswith(".weight")]:
        found = [weights.pop(layer + name) for name in _SCALES if layer + name in weights]
        scale = dequantize_tensor(found[0], torch.float32).clone() if found else None
        config = configs.get(layer)
        if scale is not None and not scale.isfinite().all():
            raise GGUFError(file.path, f"the scale of {brief(layer)}weight is not finite")
        if not weights[layer + "weight"].is_floating_point():
            weights |= _as_comfy_quant(file, layer, weights[layer + "weight"], scale, config)
        elif config and (config.get("convrot") or not _is_only_scaled(config["format"])):
            raise _unreadable(
                file, layer, f"was converted from {brief(config['format'])} as it was"
            )
        elif scale is not None:
            scales[layer + "weight"] = scale
        for name in _INPUT_SCALES:
            weights.pop(layer + name, None)
    if _are_applied_already(weights, scales):
        message = "lazygguf: %s still has fp8 scales, but its weights are scaled already."
        logger.warning(message + " The scales are left out.", printable(file.path))
        return weights, {}
    for key, scale in scales.items():
        if scale.numel() not in (1, len(weights[key])):
            why = f"has scales of the shape {tuple(scale.shape)}, for blocks of unknown size"
            raise _unreadable(file, key.removesuffix("weight"), why)
    return weights, scales


def _is_only_scaled(format_name: str) -> bool:
    return format_name.startswith("float8_") or format_name == "int8_tensorwise"


def _unreadable(file: GGUFMetadata, layer: str, why: str) -> GGUFError:
    return GGUFError(file.path, f"{brief(layer)}weight {why}", USE_A_GGML_TYPE)


def _take_quant_configs(
    file: GGUFMetadata, weights: StateDict, prefix: str
) -> dict[str, QuantConfig]:
    """Take out each layer's `comfy_quant` config, by the layer's name and a dot.

    They come as in safetensors files, or in molbal's keys.
    """
    configs = {}
    try:
        listed = json.loads(file.get("_quantization_metadata", "{}")).get("layers", {})
        for layer, config in listed.items():
            configs[layer.removeprefix(prefix) + "."] = config
        for key in [key for key in weights if key.endswith(".comfy_quant")]:
            configs[key.removesuffix("comfy_quant")] = read_comfy_quant_config(weights.pop(key))
        for key, text in file.metadata.items():
            if key.startswith("comfy.gguf.quant."):
                layer = key.removeprefix("comfy.gguf.quant.").removeprefix(prefix)
                configs[layer.removesuffix("weight")] = _from_molbal(json.loads(text))
        return {
            layer: config | {"format": str(config["format"])} for layer, config in configs.items()
        }
    except GGUFError:
        raise
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
        found = f"its notes on how layers are quantized cannot be read ({brief(error)})"
        raise GGUFError(file.path, found, USE_A_GGML_TYPE) from error


def _from_molbal(config: QuantConfig) -> QuantConfig:
    if config["format"] == "int4_cr" and config.get("backing") in ("w4a4", "w4a8"):
        return config | {"format": "convrot_w4a4"}
    # Its first converter recorded a rotation that it had not made.
    return config | {"convrot": bool(config.get("convrot") and config.get("weight_rotated"))}


def _as_comfy_quant(
    file: GGUFMetadata, layer: str, weight: Tensor, scale: Tensor | None, config: QuantConfig | None
) -> StateDict:
    if config is None:
        raise _unreadable(file, layer, "holds integers, and nothing says how they were quantized")
    if config["format"] not in ("int8_tensorwise", "convrot_w4a4") or weight.dtype != torch.int8:
        raise _unreadable(
            file, layer, f"is in the format {brief(config['format'])}, which is not read"
        )
    if scale is None or weight.ndim != 2 or scale.numel() not in (1, len(weight)):
        raise _unreadable(file, layer, "holds integers, and has no weight_scale that fits them")
    shape = (-1,) if config["format"] == "convrot_w4a4" else (-1, 1) if scale.numel() > 1 else ()
    text = torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8)
    return {layer + "weight_scale": scale.reshape(shape), layer + "comfy_quant": text}


def _are_applied_already(weights: StateDict, scales: StateDict) -> bool:
    """Tell whether the weights are scaled already, as by a tool that copies the scales too.

    Values still to be scaled reach into the hundreds. Scaled ones end at 448 times the scale,
    which tells the two apart where the scale is small.
    """
    telling = [key for key, scale in scales.items() if scale.abs().max() < 0.01][:5]
    return bool(telling) and all(
        dequantize_tensor(rows.take(weights[key], slice(64)), torch.float32).abs().max()
        <= 1.1 * _FP8_MAX * scales[key].abs().max()
        for key in telling
    )


def _scaled(weight: Tensor, scale: Tensor) -> Tensor:
    if weight.ndim == 2 and has_plain_rows(packed := pack_floats(weight)):
        if scale.numel() == 1:
            return with_params(packed, factor=scale.item())
        return with_params(packed, row_factors=RowFactors(scale.numpy().tobytes()))
    return dequantize_tensor(weight, torch.float32) * scale.view(-1, *[1] * (weight.ndim - 1))
