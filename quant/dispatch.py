"""Dequantizing and multiplying packed rows, on whichever backend is chosen."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from .backends import torch_ops
from .backends.interface import Kernels
from .backends.selection import choose
from .backends.tiles import tiled_linear
from .formats import FORMATS, PACKABLE, Format
from .int8.selection import product_for


def _kernels(packed: Tensor, fmt: Format, dtype: torch.dtype) -> Kernels:
    is_ragged = fmt.width(packed.shape[1]) % 32  # Only rows of floats can be.
    if is_ragged or fmt.qtype not in FORMATS:
        return torch_ops
    return choose(packed.device, fmt, dtype).kernels


def _dense_like(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(len(packed), PACKABLE[qtype].width(packed.shape[1]), dtype=dtype)


def _dequantize(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    fmt, out = PACKABLE[qtype], _dense_like(packed, qtype, dtype)
    if out.numel():
        _kernels(packed, fmt, dtype).dequantize(packed.contiguous(), fmt, out)
    return out


def _linear(x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None, int8: bool) -> Tensor:
    fmt, dtype, device = PACKABLE[qtype], x.dtype, x.device
    (tokens, width), (rows, row_bytes) = x.shape, packed.shape
    # The compiled kernels take bare pointers, so nothing after this would catch a mismatch.
    if width != fmt.width(row_bytes) or device != packed.device:
        raise RuntimeError(
            f"cannot multiply {tuple(x.shape)} on {device} by a {fmt.name} weight of "
            f"{rows, fmt.width(row_bytes)} on {packed.device}"
        )
    if not tokens or not rows:
        return x.new_empty(tokens, rows)
    if torch_ops.PLAIN_DTYPES.get(qtype) == dtype:
        return torch.nn.functional.linear(x, packed.contiguous().view(dtype), bias)
    if x.is_cpu and dtype.itemsize < 4:  # Most processors only emulate 16-bit matmuls.
        bias = None if bias is None else bias.float()
        return _linear(x.float(), packed, qtype, bias, int8).to(dtype)
    x, packed = x.contiguous(), packed.contiguous()
    product = product_for(device, fmt, dtype) if int8 and fmt.read else None
    if product and product.takes(tokens, rows, width):
        return product.linear(x, packed, bias)
    kernels = _kernels(packed, fmt, dtype)
    if tokens <= kernels.FUSED_TOKENS:
        out = kernels.matmul(x, packed, fmt)
        return out if bias is None else out.add_(bias)
    return tiled_linear(kernels, x, packed, fmt, bias)


# To torch.compile these are two opaque operators. Their namespace follows the module's name,
# because a process can hold the pack twice: as a node pack and as an installed package.
NAMESPACE = f"lazygguf_{zlib.crc32(__name__.encode(errors='replace')):x}"
_dequantize_op = torch.library.custom_op(f"{NAMESPACE}::dequantize", _dequantize, mutates_args=())
_dequantize_op.register_fake(_dense_like)
_linear_op = torch.library.custom_op(f"{NAMESPACE}::linear", _linear, mutates_args=())
_linear_op.register_fake(lambda x, packed, *_: x.new_empty(x.shape[0], packed.shape[0]))


def is_traced(tensor: Tensor) -> bool:
    """Return whether torch.compile is at work. An older torch shows that only by the class."""
    return torch.compiler.is_compiling() or type(tensor) is not Tensor


def dequantize(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    """Dequantize [rows, bytes] to a fresh [rows, width]."""
    return (_dequantize_op if is_traced(packed) else _dequantize)(packed, int(qtype), dtype)


def linear(
    x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None = None, int8: bool = False
) -> Tensor:
    """Return `x @ weight.T + bias` for a 2-D `x`, without ever holding a large weight dense.

    With `int8` it is an integer product, if the device has one that takes these shapes.
    """
    return (_linear_op if is_traced(packed) else _linear)(x, packed, int(qtype), bias, int8)
