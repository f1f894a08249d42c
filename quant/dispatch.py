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


def _linear(x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None) -> Tensor:
    fmt, dtype, packed = PACKABLE[qtype], x.dtype, packed.contiguous()
    # The compiled kernels take bare pointers, so nothing after this would catch a mismatch.
    if x.shape[1] != fmt.width(packed.shape[1]) or x.device != packed.device:
        raise RuntimeError(
            f"cannot multiply {tuple(x.shape)} on {x.device} by a {fmt.name} weight of "
            f"{len(packed), fmt.width(packed.shape[1])} on {packed.device}"
        )
    if not x.shape[0] or not packed.shape[0]:
        return x.new_empty(len(x), len(packed))
    if torch_ops.PLAIN_DTYPES.get(fmt.qtype) == dtype:
        return torch.nn.functional.linear(x, packed.view(dtype), bias)
    if x.is_cpu and x.element_size() < 4:  # Most processors only emulate 16-bit matmuls.
        x, bias = x.float(), None if bias is None else bias.float()
    x = x.contiguous()
    kernels = _kernels(packed, fmt, x.dtype)
    if x.shape[0] <= kernels.FUSED_TOKENS:
        out = kernels.matmul(x, packed, fmt)
        return (out if bias is None else out.add_(bias)).to(dtype)
    return tiled_linear(kernels, x, packed, fmt, bias).to(dtype)


# To torch.compile these are two opaque operators. Their namespace follows the module's name,
# because a process can hold the pack twice: as a node pack and as an installed package.
NAMESPACE = f"lazygguf_{zlib.crc32(__name__.encode(errors='replace')):x}"
_dequantize_op = torch.library.custom_op(f"{NAMESPACE}::dequantize", _dequantize, mutates_args=())
_dequantize_op.register_fake(_dense_like)
_linear_op = torch.library.custom_op(f"{NAMESPACE}::linear", _linear, mutates_args=())
_linear_op.register_fake(lambda x, packed, qtype, bias: x.new_empty(x.shape[0], packed.shape[0]))


def is_traced(tensor: Tensor) -> bool:
    """Return whether torch.compile is at work. An older torch shows that only by the class."""
    return torch.compiler.is_compiling() or type(tensor) is not Tensor


def dequantize(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    """Dequantize [rows, bytes] to a fresh [rows, width]."""
    return (_dequantize_op if is_traced(packed) else _dequantize)(packed, int(qtype), dtype)


def linear(x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` for a 2-D `x`, without ever holding a large weight dense."""
    return (_linear_op if is_traced(packed) else _linear)(x, packed, int(qtype), bias)
