"""The torch backend: complete on every device, and on the CPU the reference for the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from .. import codebooks, lasting
from ..byte_shifts import safe_byte_shifts
from ..formats import Format
from ..formats.reader import BlockValues, Codebook
from ..once import Once
from .interface import FLOAT_DTYPES

PLAIN_DTYPES: dict[int, torch.dtype] = {
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    Type.F32: torch.float32,
}

# Weights per step, which bounds the temporaries: cache-sized on a CPU, and large enough on a GPU
# to hide the cost of launching each small operation.
CPU_STEP, GPU_STEP = 1 << 22, 1 << 25

FUSED_TOKENS = 0

_WORDS = {4: torch.int32, 2: torch.int16, 1: torch.uint8}


@Once
def _shifts(shifts: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with lasting.allocation():
        return torch.tensor(shifts, dtype=dtype, device=device)[:, None]


@Once
def _four_at_once(codebook: Codebook, device: torch.device) -> Tensor:
    """Widen a 16-entry codebook to answer four indices in one lookup."""
    key = torch.arange(1 << 16, device=device)
    indices = torch.stack([key >> shift & 15 for shift in (0, 8, 4, 12)], dim=1)
    entries = codebooks.on_device(codebook, device)[:, 0]
    with lasting.allocation():
        return entries[indices].view(torch.int32).flatten()


def _in_each_byte(mask: int, size: int) -> int:
    return int.from_bytes(bytes([mask] * size), "little")


def _spread(x: Tensor, shifts: Sequence[int], span: int, mask: int) -> Tensor:
    """Repeat each run of `span` entries, shifted and masked, once for each shift."""
    shifted = x.unflatten(1, (-1, 1, span)) >> _shifts(tuple(shifts), x.dtype, x.device)
    return shifted.bitwise_and_(mask).flatten(1)


class _TorchReader:
    """A `Reader` over many blocks at once: every vector is [blocks, n]."""

    def __init__(self, blocks: Tensor) -> None:
        self.blocks = blocks

    def bytes(self, at: int, count: int) -> Tensor:
        return self.blocks[:, at : at + count]

    def _aligned(self, at: int, count: int) -> Tensor:
        return self.bytes(at, count).clone(memory_format=torch.contiguous_format)

    def ints(self, at: int, count: int, size: int) -> Tensor:
        raw = self._aligned(at, count * size)
        return raw.view(torch.int32) if size == 4 else raw.view(torch.int16).int() & 0xFFFF

    def half(self, at: int) -> Tensor:
        return self.blocks.view(torch.float16)[:, at // 2, None].float()

    def fields(self, x: Tensor, width: int, shifts: Sequence[int], span: int) -> Tensor:
        # Bytes are shifted several to a word. The mask removes what crosses from a neighbour.
        mask = (1 << width) - 1
        if x.dtype != torch.uint8:
            return _spread(x, shifts, span, mask)
        if x.is_cpu and span % 8 == 0:
            # A CPU broadcasts slowly over short runs, so it is worth an aligned copy and a `cat`.
            words = x.clone(memory_format=torch.contiguous_format).view(torch.int64)
            mask = _in_each_byte(mask, 8)
            runs = [(words >> s).bitwise_and_(mask).view(-1, span // 8) for s in shifts]
            return torch.cat(runs, dim=1).view(len(x), -1).view(torch.uint8)
        size = math.gcd(4, span, x.stride(0), x.storage_offset(), x.data_ptr())
        words = _spread(x.view(_WORDS[size]), shifts, span // size, _in_each_byte(mask, size))
        return words.view(torch.uint8)

    def lookup(self, codebook: Codebook, index: Tensor) -> Tensor:
        rows = codebooks.on_device(codebook, index.device)
        if len(rows) == 16:
            words = index.view(torch.int32)
            whole_rows, keys = _four_at_once(codebook, index.device), (words | words >> 12) & 0xFFFF
        else:
            row_type = torch.int64 if rows[0].nbytes == 8 else torch.int32
            whole_rows, keys = rows.view(row_type).flatten(), index.int()
        return whole_rows.index_select(0, keys.flatten()).view(len(index), -1).view(rows.dtype)

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def to_int32(self, x: Tensor) -> Tensor:
        return x.int()

    def to_float(self, x: Tensor) -> Tensor:
        return _signed(x).float()

    def as_half(self, x: Tensor) -> Tensor:
        return x.short().view(torch.float16).float()


def _signed(x: Tensor) -> Tensor:
    return x.view(torch.int8) if x.dtype == torch.uint8 else x


def read_blocks(blocks: Tensor, fmt: Format) -> BlockValues:
    """Return the signed quants, the scales and the offsets of [blocks, bytes]."""
    assert fmt.read
    with safe_byte_shifts(blocks.device):
        values = fmt.read(_TorchReader(blocks))
    return values._replace(q=_signed(values.q))


def _scale_into(out: Tensor, weights: BlockValues) -> None:
    """Compute `q * scale + offset` in float32, and round it once to the type of `out`."""
    shape = (len(out), weights.scale.shape[1], -1)
    out, q, scale = out.view(shape), weights.q.view(shape), weights.scale[..., None]
    offset = None if weights.offset is None else weights.offset[..., None]
    if out.is_cpu or out.dtype not in FLOAT_DTYPES:
        # To mix types in one operation, a CPU makes converted copies. In place is faster there.
        values = out.copy_(q) if out.dtype == torch.float32 else q.float()
        values.mul_(scale)
        if offset is not None:
            values.add_(offset)
        if values is not out:
            out.copy_(values)
    elif offset is None:  # A GPU converts in its registers, so this is one pass over memory.
        torch.mul(q, scale, out=out)
    else:
        torch.addcmul(offset, q, scale, out=out)


def dequantize(packed: Tensor, fmt: Format, out: Tensor) -> None:
    if fmt.read is None:
        out.copy_(packed.view(PLAIN_DTYPES[fmt.qtype]).view(out.shape))
        return
    step = (CPU_STEP if packed.is_cpu else GPU_STEP) // fmt.size
    sources, targets = packed.view(-1, fmt.nbytes), out.view(-1, fmt.size)
    for blocks, target in zip(sources.split(step), targets.split(step), strict=True):
        _scale_into(target, read_blocks(blocks, fmt))


def matmul(x: Tensor, packed: Tensor, fmt: Format) -> NoReturn:
    raise NotImplementedError("torch has no fused matmul.")
