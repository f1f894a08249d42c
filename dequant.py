"""From a packed weight's bytes to its values.

`quant/formats/` has the arithmetic of each format, and `quant/dispatch.py` picks the kernel.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn

import torch
from comfy_kitchen.tensor.base import QuantizedLayout, register_layout_class
from torch import Tensor
from torch.nn import functional

from .quant import dispatch
from .quant.params import GGMLParams, RowFactors, RowGroups
from .quant.tensor import LAYOUT, GGMLTensor, is_quantized, packed_bytes, params_of

__all__ = ["dequantize_tensor", "is_quantized"]

# A value of the nodes' `dequant_dtype` or `patch_dtype`. Other packs give real dtypes too.
DtypeOption = str | torch.dtype | None

_OPTION_DTYPES: dict[DtypeOption, torch.dtype] = {
    option: getattr(torch, name)
    for name in ("float32", "float16", "bfloat16")
    for option in (name, getattr(torch, name))
}


def option_dtype(option: DtypeOption) -> torch.dtype | None:
    """Return the dtype that an option names, or None.

    None, as for `default` and `target`, stands for the dtype that the layer computes in.
    """
    return _OPTION_DTYPES.get(option)


def dequantize_tensor(
    tensor: Tensor, dtype: torch.dtype | None = None, dequant_dtype: DtypeOption = None
) -> Tensor:
    """Return a plain tensor on the same device, by default in the dtype that `tensor` reports.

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


def dequantize_unpatched(data: Tensor, params: GGMLParams, dtype: torch.dtype) -> Tensor:
    """Return the values of a whole weight, without its patches."""
    if params.parts:
        parts = [dequantize_unpatched(p.bytes_in(data), p.params, dtype) for p in params.parts]
        dense = torch.cat(parts, dim=-2)
    else:
        dense = dequantize_rows(data, params, dtype)
        params.check_all()
    if params.row_groups:
        dense = swap_row_groups(dense, params.row_groups, axis=-2)
    if params.zero_rows:
        dense = functional.pad(dense, (0, 0, 0, params.zero_rows))
    return dense.view(params.orig_shape)


def dequantize_rows(data: Tensor, params: GGMLParams, dtype: torch.dtype) -> Tensor:
    """Return the values of packed rows. Any may be given if `params.rows_stand_alone`."""
    factors = factors_of(params, data)
    if factors is None:
        dense = dispatch.dequantize(data, params.qtype, dtype)
    else:
        dense = dispatch.dequantize(data, params.qtype, torch.float32)
        dense = dense.T.mul_(factors).T.to(dtype)
    if params.column_groups:
        dense = swap_column_groups(dense, *reversed(params.column_groups))
    return dense


def factors_of(params: GGMLParams, data: Tensor) -> Tensor | float | None:
    """Return what multiplies the values in `data`: one number, one for each row, or nothing."""
    if isinstance(params.row_factors, RowFactors) and not dispatch.is_traced(data):
        return params.row_factors.on(data.device)
    if params.row_factors:
        return torch.frombuffer(bytearray(params.row_factors), dtype=torch.float32).to(data.device)
    return None if params.factor == 1 else params.factor


def swap_row_groups(x: Tensor, groups: RowGroups, axis: int) -> Tensor:
    """Put the axis that stands for a weight's rows from the stored order into the meant one."""
    axis, (outer, a, b, kept) = axis % x.ndim, groups
    rest = x.narrow(axis, kept, x.shape[axis] - kept).unflatten(axis, (outer, a, b, -1))
    rest = rest.transpose(axis + 1, axis + 2).flatten(axis, axis + 3)
    return torch.cat([x.narrow(axis, 0, kept), rest], axis) if kept else rest


def swap_column_groups(x: Tensor, a: int, b: int) -> Tensor:
    """View the last axis as [a, b, n] and exchange the first two."""
    return x.unflatten(-1, (a, b, -1)).transpose(-3, -2).flatten(-3)


class GGMLLayout(QuantizedLayout):
    """What comfy-kitchen and ComfyUI call to turn a packed weight into values, or back."""

    Params = GGMLParams

    @classmethod
    def dequantize(cls, qdata: Tensor, params: GGMLParams) -> Tensor:
        dense = dequantize_unpatched(qdata, params, params.orig_dtype)
        return dense if params.patches is None else params.patches.merge_into(dense)

    @classmethod
    def get_plain_tensors(cls, qtensor: Tensor) -> tuple[Tensor, ...]:
        return (packed_bytes(qtensor),)

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: object) -> NoReturn:
        raise RuntimeError("GGUF weights are never requantized: that would round a LoRA away.")

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: GGMLParams) -> dict[str, Tensor]:
        """Give ComfyUI's save nodes the weight's one key, under which it is saved dense."""
        return {"": GGMLTensor(qdata, LAYOUT, params)}


register_layout_class(LAYOUT, GGMLLayout)
