"""The operations that use a packed weight without dequantizing all of it.

This module also gives `GGMLTensor`, and `GGMLOps`: the layers to pass to ComfyUI as
`custom_operations`, which call these operations.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from comfy_kitchen.tensor.base import register_layout_op
from torch import Tensor
from torch.nn import functional

from .dequant import GGMLLayout, dequantize_rows, dequantize_tensor, swap_column_groups
from .quant import dispatch
from .quant.tensor import (
    GGMLParams,
    GGMLTensor,
    has_plain_rows,
    packed_bytes,
    params_of,
    with_params,
)

if TYPE_CHECKING:
    from .comfyui.layers import GGMLOps

__all__ = ["GGMLOps", "GGMLTensor"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the dtype of `x`, for a packed or a dense weight."""
    if has_plain_rows(weight):
        return unpatched_linear(x, packed_bytes(weight), params_of(weight), bias)
    return functional.linear(x, dequantize_tensor(weight, x.dtype), bias)


def unpatched_linear(x: Tensor, data: Tensor, params: GGMLParams, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` from a weight's packed bytes. Its patches are left to the caller."""
    rows, width = params.orig_shape
    # The kernels need whole rows, and autograd cannot see through them.
    if data.shape[0] != rows or (x.requires_grad and torch.is_grad_enabled()):
        return functional.linear(x, dequantize_rows(data, params, x.dtype).view(rows, width), bias)
    tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if params.column_groups:
        tokens = swap_column_groups(tokens, *params.column_groups)
    if params.factor == 1:
        out = dispatch.linear(tokens, data, params.qtype, bias)
    else:
        # Until the factor is applied, the result can be beyond float16's range.
        out = dispatch.linear(tokens.float(), data, params.qtype) * params.factor
        out = (out if bias is None else out + bias).to(x.dtype)
    return out.view(*x.shape[:-1], rows)


def embedding(ids: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`F.embedding`. Only the rows asked for are moved to the device of `ids` and dequantized."""
    dtype = dtype or weight.dtype
    if not has_plain_rows(weight):
        return functional.embedding(ids, dequantize_tensor(weight, dtype))
    rows = packed_bytes(weight).index_select(0, ids.flatten().to(weight.device)).to(ids.device)
    return dequantize_rows(rows, params_of(weight), dtype).view(*ids.shape, weight.shape[-1])


def expert(experts: Tensor, index: int) -> Tensor:
    """One matrix of an [experts, rows, width] weight. It is still packed if the whole is."""
    if not has_plain_rows(experts):
        return experts[index]
    _, rows, width = experts.shape
    data = packed_bytes(experts)[index * rows : (index + 1) * rows]
    return with_params(experts, data, orig_shape=(rows, width))


# Through these two, torch's own `F.linear` and `F.embedding` keep a weight packed. For any other
# operation, comfy-kitchen dequantizes the whole weight first.


@register_layout_op(torch.ops.aten.linear.default, GGMLLayout)
def _aten_linear(_: Tensor, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor:
    x, weight = args[:2]
    bias = args[2] if len(args) > 2 else kwargs.get("bias")
    if bias is not None:
        bias = dequantize_tensor(bias, x.dtype)
    return linear(dequantize_tensor(x), weight, bias)


@register_layout_op(torch.ops.aten.embedding.default, GGMLLayout)
def _aten_embedding(_: Tensor, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor:
    weight, ids = args[:2]
    return embedding(ids, weight)


def __getattr__(name: str) -> Any:
    """`GGMLOps` derives from ComfyUI's layers, so it is imported only when it is asked for."""
    if name == "GGMLOps":
        from .comfyui.layers import GGMLOps

        return GGMLOps
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
