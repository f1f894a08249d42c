"""Values and products of a weight, packed or dense."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from comfy_kitchen.tensor.base import register_layout_op
from torch import Tensor
from torch.nn import functional

from .quant import dispatch
from .quant.tensor import (
    GGMLLayout,
    aten,
    dequantize_rows,
    is_quantized,
    swap_column_groups,
    with_params,
)


def dequantize_tensor(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A plain tensor on the same device. `dtype` defaults to the one that `tensor` reports."""
    dtype = dtype or tensor.dtype
    if not is_quantized(tensor):
        return tensor.to(dtype)
    weight: Any = tensor
    return GGMLLayout.dequantize(weight._qdata, replace(weight._params, orig_dtype=dtype))


def has_plain_rows(weight: Any) -> bool:
    """Whether each packed row is one finished row of the weight."""
    if not is_quantized(weight) or weight._params.patches is not None:
        return False
    return weight._qdata.shape[0] == math.prod(weight.shape[:-1])


def base_linear(x: Tensor, qdata: Tensor, params: Any, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` for the weight before its patches."""
    rows, width = params.orig_shape
    if qdata.shape[0] != rows or (x.requires_grad and torch.is_grad_enabled()):
        return functional.linear(x, dequantize_rows(qdata, params, x.dtype).view(rows, width), bias)
    flat = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if params.column_groups:
        flat = swap_column_groups(flat, *params.column_groups)
    if params.factor == 1:
        out = dispatch.linear(flat, qdata, params.qtype, bias)
    else:  # Before the factor, the product can be beyond float16's range.
        out = dispatch.linear(flat.float(), qdata, params.qtype) * params.factor
        out = (out if bias is None else out + bias).to(x.dtype)
    return out.view(*x.shape[:-1], rows)


def linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the dtype of `x`."""
    if has_plain_rows(weight):
        return base_linear(x, weight._qdata, weight._params, bias)
    return functional.linear(x, dequantize_tensor(weight, x.dtype), bias)


def embedding(ids: Tensor, weight: Any, dtype: torch.dtype | None = None) -> Tensor:
    """`F.embedding`, moving to the device of `ids` and dequantizing only the rows asked for."""
    dtype = dtype or weight.dtype
    if not has_plain_rows(weight):
        return functional.embedding(ids, dequantize_tensor(weight, dtype))
    rows = weight._qdata.index_select(0, ids.flatten().to(weight.device)).to(ids.device)
    return dequantize_rows(rows, weight._params, dtype).view(*ids.shape, weight.shape[-1])


def expert(bank: Any, index: int) -> Tensor:
    """One matrix of an [experts, rows, width] weight, still packed if the bank is."""
    if not has_plain_rows(bank):
        return bank[index]
    _, rows, width = bank.shape
    return with_params(
        bank, bank._qdata[index * rows : (index + 1) * rows], orig_shape=(rows, width)
    )


@register_layout_op(aten.linear.default, GGMLLayout)
def _linear_op(_: Tensor, args: Any, kwargs: Any) -> Tensor:
    x, weight, bias = (*args, kwargs.get("bias"))[:3]
    return linear(
        dequantize_tensor(x), weight, None if bias is None else dequantize_tensor(bias, x.dtype)
    )


@register_layout_op(aten.embedding.default, GGMLLayout)
def _embedding_op(_: Tensor, args: Any, kwargs: Any) -> Tensor:
    return embedding(args[1], args[0])
