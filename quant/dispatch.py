"""Decoding and multiplying packed rows, on whichever backend is chosen."""

from __future__ import annotations

import zlib
from types import ModuleType

import torch
from torch import Tensor

from .backends import torch_ops
from .backends.selection import Operation, choose
from .formats import FORMATS, Format

# The most dense bytes that a product holds at once.
CPU_TILE_BYTES, GPU_TILE_BYTES = 16 << 20, 128 << 20


def _backend(
    packed: Tensor, fmt: Format, operation: Operation, dtype: torch.dtype
) -> ModuleType | None:
    if fmt.width(packed.shape[1]) % 32:  # Only 16-bit float rows can be this ragged.
        return None
    return choose(packed.device, fmt, operation, dtype).backend


def decode_into(packed: Tensor, fmt: Format, out: Tensor) -> Tensor:
    """Both are contiguous, and `out` is [rows, width]."""
    if out.numel():
        (_backend(packed, fmt, "decode", out.dtype) or torch_ops).decode(packed, fmt, out)
    return out


def _dense_like(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(len(packed), FORMATS[qtype].width(packed.shape[1]), dtype=dtype)


def _decode(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    return decode_into(packed.contiguous(), FORMATS[qtype], _dense_like(packed, qtype, dtype))


def _tiled(x: Tensor, packed: Tensor, fmt: Format, bias: Tensor | None) -> Tensor:
    """Decode a tile of rows at a time into one buffer, for the vendor's matmul."""
    (tokens, width), rows = x.shape, len(packed)
    budget = CPU_TILE_BYTES if x.is_cpu else GPU_TILE_BYTES
    tiles = -(-rows * width * x.element_size() // budget)
    step = min(rows, -(-rows // (tiles * 16)) * 16)
    buffer = x.new_empty(step, width)
    # CPU BLAS is up to twice as fast with the long side first.
    flipped = x.is_cpu and tokens < step
    out = x.new_empty(rows, tokens).T if flipped else x.new_empty(tokens, rows)
    for first in range(0, rows, step):
        part, target = packed[first : first + step], out[:, first : first + step]
        tile = decode_into(part, fmt, buffer[: len(part)])
        if bias is None:
            torch.mm(x, tile.T, out=target)
        else:
            torch.addmm(bias[first : first + step], x, tile.T, out=target)
    return out.contiguous()


def _linear(x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None) -> Tensor:
    fmt, dtype, packed = FORMATS[qtype], x.dtype, packed.contiguous()
    # The compiled kernels take bare pointers, so nothing after this would catch a mismatch.
    if x.shape[1] != fmt.width(packed.shape[1]) or x.device != packed.device:
        raise RuntimeError(
            f"cannot multiply {tuple(x.shape)} on {x.device} by a {fmt.name} weight of "
            f"{len(packed), fmt.width(packed.shape[1])} on {packed.device}"
        )
    if not len(x) or not len(packed):
        return x.new_empty(len(x), len(packed))
    if torch_ops.HALVES.get(fmt.qtype) == dtype:
        return torch.nn.functional.linear(x, packed.view(dtype), bias)
    if x.is_cpu and x.element_size() < 4:  # Most processors only emulate 16-bit products.
        x, bias = x.float(), None if bias is None else bias.float()
    x = x.contiguous()
    decoder = _backend(packed, fmt, "decode", x.dtype)
    few = decoder is not None and len(x) <= decoder.FUSED_TOKENS
    if few and (fused := _backend(packed, fmt, "matmul", x.dtype)):
        out = fused.matmul(x, packed, fmt)
        return (out if bias is None else out.add_(bias)).to(dtype)
    return _tiled(x, packed, fmt, bias).to(dtype)


# To torch.compile these are two opaque operators. Their namespace follows the module's name,
# because a process can hold the pack twice: as a node pack and as an installed package.
_NAMESPACE = f"lazygguf_{zlib.crc32(__name__.encode(errors='replace')):x}"
_decode_op = torch.library.custom_op(f"{_NAMESPACE}::decode", _decode, mutates_args=())
_decode_op.register_fake(_dense_like)
_linear_op = torch.library.custom_op(f"{_NAMESPACE}::linear", _linear, mutates_args=())
_linear_op.register_fake(lambda x, packed, qtype, bias: x.new_empty(x.shape[0], packed.shape[0]))


def decode(packed: Tensor, qtype: int, dtype: torch.dtype) -> Tensor:
    """[rows, bytes] to a fresh [rows, width]."""
    return (_decode_op if torch.compiler.is_compiling() else _decode)(packed, int(qtype), dtype)


def linear(x: Tensor, packed: Tensor, qtype: int, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for a 2-D `x`, without ever holding a large weight dense."""
    return (_linear_op if torch.compiler.is_compiling() else _linear)(x, packed, int(qtype), bias)
