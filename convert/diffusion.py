"""How the writers of diffusion models change a tensor's shape to store it, and the way back."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from ..container import GGUFFile, TensorInfo, limits
from ..dequant import dequantize_tensor
from ..errors import GGUFError, brief
from ..quant.tensor import StateDict, is_quantized, pack_halves, with_params

# ComfyUI's `detect_unet_config` reads these weights' last axes, before any model can say what
# shape it wants.
_FIVE_AXES = ("patch_embedding.weight", "img_in.proj.weight")


def original_shape(file: GGUFFile, info: TensorInfo) -> tuple[int, ...]:
    """ComfyUI-GGUF's converter reshapes some tensors into whole blocks, and notes the old shape."""
    key = f"comfy.gguf.orig_shape.{info.name}"
    noted = file.metadata.get(key)
    if noted is None:
        return info.shape
    is_integers = isinstance(noted, np.ndarray) and noted.dtype.kind in "iu"
    if is_integers and 0 < len(noted) <= limits.DIMENSIONS:
        shape = tuple(noted.tolist())
        if min(shape) > 0 and math.prod(shape) == math.prod(info.shape):
            return shape
    raise GGUFError(file.path, f"{brief(key)} is {brief(noted)}, which does not fit {info.shape}")


def strip_prefix(state_dict: StateDict, prefix: str) -> StateDict:
    """A checkpoint's part that has this prefix. If it has none, it is that part already."""
    part = {key.removeprefix(prefix): w for key, w in state_dict.items() if key.startswith(prefix)}
    return part or state_dict


def pack_matrices(state_dict: StateDict) -> StateDict:
    """Treat the F16 and BF16 weights of Linears as packed, but not those of convolutions."""
    return {key: pack_halves(w) if w.ndim == 2 else w for key, w in state_dict.items()}


def restore_fifth_axis(state_dict: StateDict) -> None:
    """ggml has four axes, so stable-diffusion.cpp merges the first two of a Conv3d's five.

    The bias tells how long the first one was.
    """
    for key in state_dict.keys() & _FIVE_AXES:
        weight, bias = state_dict[key], state_dict.get(key.removesuffix("weight") + "bias")
        if weight.ndim == 4 and bias is not None and len(weight) > len(bias):
            state_dict[key] = dequantize_tensor(weight).unflatten(0, (len(bias), -1))


def restore_shape(weight: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """The weight in the shape that its model wants, or None if no writer stores that shape so.

    Writers drop axes of size 1, add them, and merge the first two of five.
    """
    same_but_for_ones = [n for n in weight.shape if n != 1] == [n for n in shape if n != 1]
    merged = len(shape) > 4 and tuple(weight.shape) == (shape[0] * shape[1], *shape[2:])
    if not same_but_for_ones and not merged:
        return None
    if is_quantized(weight) and shape[-1:] == weight.shape[-1:]:
        return with_params(weight, orig_shape=shape)
    return dequantize_tensor(weight).reshape(shape)
