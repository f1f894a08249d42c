"""The operations that use a packed weight without dequantizing all of it.

This module also gives `GGMLTensor`, and `GGMLOps`: the layers to pass to ComfyUI as
`custom_operations`, which call these operations.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from comfy_kitchen.tensor.base import register_layout_op
from torch import Tensor
from torch.nn import functional

from .dequant import (
    GGMLLayout,
    dequantize_rows,
    dequantize_tensor,
    dequantize_unpatched,
    factors_of,
    swap_column_groups,
    swap_row_groups,
)
from .quant import dispatch
from .quant.matmuls import INT8
from .quant.params import GGMLParams, Part
from .quant.tensor import (
    GGMLTensor,
    has_plain_rows,
    has_whole_rows,
    is_quantized,
    packed_bytes,
    params_of,
    with_params,
)

if TYPE_CHECKING:
    from .comfyui.layers import GGMLOps

__all__ = ["GGMLOps", "GGMLTensor"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, exact: bool = False) -> Tensor:
    """Compute `F.linear` in the dtype of `x`, for a packed or a dense weight.

    A weight that is marked for int8 is multiplied so, unless gradients are on or `exact` is given.
    """
    if not stays_packed(weight) or len(params_of(weight).orig_shape) != 2:
        return functional.linear(x, dequantize_tensor(weight, x.dtype), bias)
    data, params = packed_bytes(weight), params_of(weight)
    if not torch.is_grad_enabled():
        out = _unpatched_linear(x, data, params, bias, params.matmul == INT8 and not exact)
    elif x.requires_grad or (bias is not None and bias.requires_grad):
        out = _LinearWithGradient.apply(x, data, params)
        out = out if bias is None else out + bias
    else:
        out = _unpatched_linear(x, data, params, bias, int8=False)
    return out if params.patches is None else params.patches.add_to_linear(out, x)


def stays_packed(weight: Tensor) -> bool:
    """Return whether an operation can use the weight without dequantizing all of it.

    The kernels need whole rows, and any patch but a plain LoRA needs the dense weight. So do plain
    LoRAs while torch.compile traces, because it cannot follow their tensors.
    """
    if not has_whole_rows(weight):
        return False
    patches = params_of(weight).patches
    return patches is None or (
        patches.are_low_rank and not dispatch.is_traced(packed_bytes(weight))
    )


class _LinearWithGradient(torch.autograd.Function):
    """A packed Linear with a gradient for its input.

    Autograd cannot see through the kernels, and would keep a dense weight for the way back.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, params: GGMLParams) -> Tensor:
        # On a GPU the bytes may lie in the buffer that ComfyUI streams the next weight through.
        ctx.data, ctx.params = data if data.is_cpu else data.clone(), params
        return _unpatched_linear(x, data, params, None, int8=False).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ dequantize_unpatched(ctx.data, ctx.params, gradient.dtype), None, None


def _unpatched_linear(
    x: Tensor, data: Tensor, params: GGMLParams, bias: Tensor | None, int8: bool
) -> Tensor:
    *batch, width = x.shape
    tokens = x.reshape(math.prod(batch), width)
    if params.rows_stand_alone and params.factor == 1 and not params.zero_rows:
        out = _matmul(tokens, data, params, bias, int8)
    else:
        out = _rearranged_matmul(tokens, data, params, int8)
        out = (out if bias is None else out + bias).to(x.dtype)
    return out.view(*batch, params.orig_shape[0])


def _matmul(
    tokens: Tensor, data: Tensor, params: GGMLParams, bias: Tensor | None, int8: bool
) -> Tensor:
    """Multiply by the rows as they are stored."""
    if params.column_groups:
        tokens = swap_column_groups(tokens, *params.column_groups)
    out = dispatch.linear(tokens, data, params.qtype, bias, int8)
    params.check_all()
    return out


def _rearranged_matmul(tokens: Tensor, data: Tensor, params: GGMLParams, int8: bool) -> Tensor:
    """Multiply, and do to the result's columns what is due to the rows of the weight."""
    if params.parts:
        parts = [_rearranged_matmul(tokens, p.bytes_in(data), p.params, int8) for p in params.parts]
        out = torch.cat(parts, dim=1)
    elif (factors := factors_of(params, data)) is not None:
        # Until the factor is applied, the result can be beyond float16's range.
        upcast = tokens.float() if tokens.dtype == torch.float16 else tokens
        out = _matmul(upcast, data, params, None, int8).float() * factors
    else:
        out = _matmul(tokens, data, params, None, int8)
    if params.row_groups:
        out = swap_row_groups(out, params.row_groups, axis=1)
    return functional.pad(out, (0, params.zero_rows)) if params.zero_rows else out


def embedding(ids: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Compute `F.embedding`, moving and dequantizing only the rows that `ids` asks for."""
    dtype = dtype or weight.dtype
    if not stays_packed(weight) or not params_of(weight).rows_stand_alone:
        return functional.embedding(ids, dequantize_tensor(weight.to(ids.device), dtype))
    data, params = packed_bytes(weight), params_of(weight)
    params.check_for_lookup()
    ids_at_weight = ids.flatten().to(data.device)
    stored_ids = ids_at_weight.clamp(max=len(data) - 1) if params.zero_rows else ids_at_weight
    out = dequantize_rows(data.index_select(0, stored_ids).to(ids.device), params, dtype)
    if params.zero_rows:
        out = out.masked_fill(ids.reshape(-1, 1) >= len(data), 0)
    if params.patches is not None:
        out = params.patches.add_to_embedding(out, ids_at_weight)
    return out.view(*ids.shape, params.orig_shape[-1])


def expert(experts: Tensor, index: int) -> Tensor:
    """Return one matrix of an [experts, rows, width] weight, still packed if the whole is."""
    _, rows, width = experts.shape
    parts = params_of(experts).parts if is_quantized(experts) else ()
    if parts and params_of(experts).patches is None:
        of_expert = tuple(_part_of_expert(part, index) for part in parts)
        return with_params(experts, orig_shape=(rows, width), parts=of_expert)
    if not has_plain_rows(experts):
        return experts[index]
    data = packed_bytes(experts)[index * rows : (index + 1) * rows]
    return with_params(experts, data, orig_shape=(rows, width))


def _part_of_expert(part: Part, index: int) -> Part:
    _, rows, width = part.params.orig_shape
    params = replace(part.params, orig_shape=(rows, width))  # type: ignore[call-arg]
    return Part(part.start + index * rows * part.row_bytes, part.row_bytes, params)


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
    """Import `GGMLOps` only when it is asked for, because it derives from ComfyUI's layers."""
    if name == "GGMLOps":
        from .comfyui.layers import GGMLOps

        return GGMLOps
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
