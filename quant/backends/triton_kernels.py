"""The Triton backend: one dequantize kernel and one fused matmul, each taking a format's function.

Launch shapes are fixed, so there is no autotuning, and nothing here waits for the device.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..codebooks import table
from ..formats import Format
from .triton_formats import FUNCTIONS

# The fused kernel dequantizes once per token, so it pays only for a few.
FUSED_TOKENS = 4

# Groups of 16 weights per dequantizing program; rows and groups per step of the fused kernel.
DEQUANTIZE_SHAPE = {"GROUPS": 128}
MATMUL_SHAPE = {"ROWS": 4, "GROUPS": 32}


@triton.jit(do_not_specialize=["count"])
def dequantize_kernel(
    packed: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    t: tl.tensor,
    u: tl.tensor,
    WEIGHT: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    NBYTES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    j = tl.arange(0, 16)[None, :]
    inside = tl.minimum(group, count - 1)  # The last program rereads the last group.
    g = (inside % PER_BLOCK).to(tl.int32)
    values = WEIGHT(packed + inside // PER_BLOCK * NBYTES, g, j, t, u)
    tl.store(out + group * 16 + j, values.to(out.dtype.element_ty), mask=group < count)


@triton.jit(do_not_specialize=["rows", "tokens"])
def matmul_kernel(
    packed: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    t: tl.tensor,
    u: tl.tensor,
    WEIGHT: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    NBYTES: tl.constexpr,
    PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    # Neighbouring programs take the same rows for different tokens, and so share the cache.
    token = (tl.program_id(0) % tokens).to(tl.int64)
    row = (tl.program_id(0) // tokens).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts = packed + tl.minimum(row, rows - 1)[:, None, None] * (PER_ROW // PER_BLOCK * NBYTES)
    j = tl.arange(0, 16)[None, None, :]
    sums = tl.zeros((ROWS, GROUPS, 16), tl.float32)
    for first in range(0, PER_ROW, GROUPS):
        group = first + tl.arange(0, GROUPS)[None, :, None]
        inside = tl.minimum(group, PER_ROW - 1)
        weights = WEIGHT(starts + inside // PER_BLOCK * NBYTES, inside % PER_BLOCK, j, t, u)
        values = tl.load(x + (token * PER_ROW + group) * 16 + j, mask=group < PER_ROW, other=0.0)
        sums += weights * values.to(tl.float32)
    totals = tl.sum(tl.sum(sums, axis=2), axis=1)
    tl.store(out + token * rows + row, totals.to(out.dtype.element_ty), mask=row < rows)


def format_arguments(packed: Tensor, fmt: Format) -> dict[str, Any]:
    function, *names = FUNCTIONS[fmt.qtype]
    codebooks = [table(name, packed.device) for name in names]
    # The kernels always take two codebooks. Any pointer will do for one that is never read.
    t = codebooks[0] if codebooks else packed
    u = codebooks[1] if len(codebooks) > 1 else packed
    # F16 and BF16 have blocks of one weight, so a group of 16 stands in for their block.
    size = max(fmt.size, 16)
    return {
        "t": t,
        "u": u,
        "WEIGHT": function,
        "PER_BLOCK": size // 16,
        "NBYTES": size // fmt.size * fmt.nbytes,
    }


def dequantize(packed: Tensor, fmt: Format, out: Tensor) -> None:
    count = out.numel() // 16
    grid = (triton.cdiv(count, DEQUANTIZE_SHAPE["GROUPS"]),)
    with torch.cuda.device_of(packed):
        dequantize_kernel[grid](
            packed, out, count, **format_arguments(packed, fmt), **DEQUANTIZE_SHAPE
        )


def matmul(x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
    """`x @ weight.T`, summed in float32 whatever the type of `x`."""
    (tokens, width), rows = x.shape, len(packed)
    out = x.new_empty(tokens, rows)
    grid = (triton.cdiv(rows, MATMUL_SHAPE["ROWS"]) * tokens,)
    arguments = format_arguments(packed, fmt) | MATMUL_SHAPE
    with torch.cuda.device_of(packed):
        matmul_kernel[grid](packed, x, out, rows, tokens, PER_ROW=width // 16, **arguments)
    return out
