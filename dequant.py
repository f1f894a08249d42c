"""From a packed weight's bytes to its values.

`quant/formats.py` has the arithmetic of each format, and `quant/dispatch.py` picks the kernel.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn

import torch
from comfy_kitchen.tensor.base import QuantizedLayout, register_layout_class
from torch import Tensor

from .quant import dispatch
from .quant.tensor import LAYOUT, GGMLParams, GGMLTensor, is_quantized, packed_bytes, params_of

__all__ = ["dequantize_tensor", "is_quantized"]

# A value of the nodes' `dequant_dtype` or `patch_dtype`. Other packs give real dtypes too.
DtypeOption = str | torch.dtype | None

_OPTION_DTYPES: dict[DtypeOption, torch.dtype] = {
    option: getattr(torch, name)
    for name in ("float32", "float16", "bfloat16")
    for option in (name, getattr(torch, name))
}


def option_dtype(option: DtypeOption) -> torch.dtype | None:
    """None for any other, such as `default` and `target`: the dtype that the layer computes in."""
    return _OPTION_DTYPES.get(option)


def dequantize_tensor(
    tensor: Tensor, dtype: torch.dtype | None = None, dequant_dtype: DtypeOption = None
) -> Tensor:
    """A plain tensor on the same device. `dtype` defaults to the one that `tensor` reports.

    A packed weight's values are first rounded to `dequant_dtype`, if that names a dtype.

    >>> state_dict, _ = gguf_sd_loader("flux1-dev-Q4_K_S.gguf")
    >>> dense = dequantize_tensor(state_dict["img_in.weight"], torch.float32)
    """
    dtype = dtype or tensor.dtype
    if not is_quantized(tensor):
        return tensor.to(dtype)
    rounding = option_dtype(dequant_dtype) or dtype
    params = replace(params_of(tensor), orig_dtype=rounding)  # type: ignore[call-arg]
    return GGMLLayout.dequantize(packed_bytes(tensor), params).to(dtype)


def dequantize_rows(data: Tensor, params: GGMLParams, dtype: torch.dtype) -> Tensor:
    """The values of any rows of a weight's packed bytes, without its patches."""
    if params.factor == 1:
        dense = dispatch.dequantize(data, params.qtype, dtype)
    else:
        dense = dispatch.dequantize(data, params.qtype, torch.float32)
        dense = dense.mul_(params.factor).to(dtype)
    if params.column_groups:
        dense = swap_column_groups(dense, *reversed(params.column_groups))
    return dense


def swap_column_groups(x: Tensor, a: int, b: int) -> Tensor:
    """View the last axis as [a, b, n] and exchange the first two."""
    return x.unflatten(-1, (a, b, -1)).transpose(-3, -2).flatten(-3)


class GGMLLayout(QuantizedLayout):
    """What comfy-kitchen and ComfyUI call to turn a packed weight into values, or back."""

    Params = GGMLParams

    @classmethod
    def dequantize(cls, qdata: Tensor, params: GGMLParams) -> Tensor:
        dense = dequantize_rows(qdata, params, params.orig_dtype).view(params.orig_shape)
        return dense if params.patches is None else params.patches.merge_into(dense)

    @classmethod
    def get_plain_tensors(cls, qtensor: Tensor) -> tuple[Tensor, ...]:
        return (packed_bytes(qtensor),)

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: object) -> NoReturn:
        raise RuntimeError("GGUF weights are never requantized: that would round a LoRA away.")

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: GGMLParams) -> dict[str, Tensor]:
        """ComfyUI's save nodes ask which keys a weight has. It has one, and is saved dense."""
        return {"": GGMLTensor(qdata, LAYOUT, params)}


register_layout_class(LAYOUT, GGMLLayout)
