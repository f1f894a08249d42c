"""How the writers of diffusion models and VAEs change a tensor's shape, and the way back."""

from __future__ import annotations

import re

from torch import Tensor

from ..container import GGUFFile
from ..dequant import dequantize_tensor
from ..quant.tensor import StateDict, is_quantized, pack_halves, with_params
from .read import check_plain_tensors
from .scales import apply_scales

# ComfyUI's `detect_unet_config` reads the second axis of these, whose first has the size 1. No bias
# says so. Each is given with its number of axes.
_FIRST_AXIS_IS_ONE = {
    "pos_embed": 3,  # SD3 and PixArt
    "pos_embed.pos_embed": 3,  # The same under diffusers' names
    "positional_encoding": 3,  # AuraFlow
    "img_emb.emb_pos": 3,  # Wan FLF2V
    "txtfusion.projector.weight": 2,  # Krea 2
}

# A checkpoint has these beside the model, and ComfyUI builds the model with them: what it predicts,
# Stable Audio's embedders of seconds and Zero123's projection.
BESIDE_THE_MODEL = re.compile(
    r"(v_pred|ztsnr|edm_mean|edm_std|edm_vpred\.sigma_m(ax|in))$"
    r"|conditioner\.conditioners\.seconds_(start|total)\.|cc_projection\."
)

_UNET_PROJECTION = re.compile(r"(\w+_blocks\.\d+|middle_block)\.1\.proj_(in|out)\.weight")
_SD1_CONTEXT_WIDTH = 768


def strip_prefix(state_dict: StateDict, prefix: str) -> StateDict:
    """Return the part of a checkpoint that has this prefix, or all of it if none has."""
    part = {key.removeprefix(prefix): w for key, w in state_dict.items() if key.startswith(prefix)}
    return part or state_dict


def read_diffusion_weights(file: GGUFFile, stored: StateDict, prefix: str) -> StateDict:
    """Return the diffusion model among a file's tensors, ready for ComfyUI's detection."""
    weights = strip_prefix(stored, prefix)
    weights = {key: _with_first_axes(key, weights) for key in weights}
    _flatten_unet_projections(weights)
    # The F16 and BF16 weights of Linears count as packed, but not those of convolutions.
    weights = {key: pack_halves(w) if w.ndim == 2 else w for key, w in weights.items()}
    check_plain_tensors(weights)
    return apply_scales(file, weights, prefix)


def read_vae_weights(file: GGUFFile, stored: StateDict, prefix: str) -> StateDict:
    """Return the VAE among a file's tensors, ready for ComfyUI's detection."""
    part = strip_prefix(stored, prefix)
    weights = {key: _with_first_axes(key, part) for key in part}
    # Detection reads Wan's last Conv3d, which with its axes merged looks like a transposed Conv2d.
    if any(weights[key].ndim == 5 > part[key].ndim for key in part):
        weights = {key: _with_first_axes(key, part, may_be_transposed=False) for key in part}
    check_plain_tensors(weights)
    return apply_scales(file, weights, prefix)


def _with_first_axes(key: str, weights: StateDict, may_be_transposed: bool = True) -> Tensor:
    """Restore the leading axes of a weight, which its writer merged or dropped.

    ggml has four axes, and does not count leading ones of size 1. So its writers merge the first
    two of a Conv3d's five, and drop a first axis of 1. Detection reads shapes before any model can
    say what it wants, but a bias tells how long that axis was.
    """
    weight, shape = weights[key], tuple(weights[key].shape)
    bias = weights.get(key.removesuffix("weight") + "bias") if key.endswith(".weight") else None
    if key in _FIRST_AXIS_IS_ONE:
        shape = (1,) * (_FIRST_AXIS_IS_ONE[key] - len(shape)) + shape
    elif bias is not None and bias.ndim == 1 and shape and 0 < len(bias) < shape[0]:
        # A transposed convolution has its outputs on the second axis.
        is_transposed = may_be_transposed and len(shape) > 2 and shape[1] == len(bias)
        if len(shape) == 4 and shape[0] % len(bias) == 0 and not is_transposed:
            shape = (len(bias), shape[0] // len(bias), *shape[1:])
        elif len(shape) < 4 and len(bias) == 1:
            shape = (1, *shape)
    return weight if shape == weight.shape else _reshaped(weight, shape)


def _flatten_unet_projections(weights: StateDict) -> None:
    """Turn a UNet's 1x1 projections back into Linears, unless the model is SD1.

    stable-diffusion.cpp stores these Linears as 1x1 convolutions, which only SD1's are.
    """
    contexts = {w.shape[-1] for key, w in weights.items() if key.endswith("attn2.to_k.weight")}
    if _SD1_CONTEXT_WIDTH not in contexts:
        for key, weight in weights.items():
            if _UNET_PROJECTION.fullmatch(key) and weight.shape[2:] == (1, 1):
                weights[key] = _reshaped(weight, weight.shape[:2])


def _reshaped(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    if is_quantized(weight) and shape[-1:] == weight.shape[-1:]:
        return with_params(weight, orig_shape=tuple(shape))
    return dequantize_tensor(weight).reshape(shape)


def restore_shape(weight: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """Return the weight in the shape that its model wants, or None if no writer stores it so.

    Writers drop axes of size 1, add them, and merge the first two of five.
    """
    stored = tuple(weight.shape)
    same_but_for_ones = [n for n in stored if n != 1] == [n for n in shape if n != 1]
    # `_with_first_axes` can only guess, so a weight may also have five axes where four are wanted.
    shorter, longer = sorted((stored, shape), key=len)
    merged = len(longer) > 4 and shorter == (longer[0] * longer[1], *longer[2:])
    return _reshaped(weight, shape) if same_but_for_ones or merged else None
