"""The source of one format's GPU kernels: `c_kernels.h`, completed from the format's function."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from ..formats import Format
from ..formats.reader import Codebook
from .c_reader import WEIGHTS_PER_THREAD, block_size, dequantize_block

_MACROS = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}

# The threads in a thread block. In the fused matmul, LANES of them share a row of the weight.
THREADS, LANES = 128, 32

# The fused matmul reads every token's input again for each row. At about this many tokens,
# that traffic nears what it costs to write the dense weight once and read it back.
MAX_FUSED_TOKENS = 8

# Dense values are read and written this many bytes at a time.
RUN_BYTES = 16


def _codebook(codebook: Codebook) -> str:
    words = codebook.rows().flatten().view("<u4").tolist()
    return f"alignas(8) CODEBOOK u32 codebook_{codebook.name}[] = {{{','.join(map(hex, words))}}};"


def source(fmt: Format, dtype: torch.dtype) -> str:
    """Return the source of the kernels `dequantize` and `matmul` for dense values of this dtype."""
    (weights, nbytes), run = block_size(fmt), RUN_BYTES // dtype.itemsize
    reader = dequantize_block(fmt, run)
    sizes = {
        _MACROS[dtype]: 1,
        "RUN": run,
        "BLOCK_PIECES": weights // WEIGHTS_PER_THREAD,
        "BLOCK_BYTES": nbytes,
        "THREADS": THREADS,
        "LANES": LANES,
        "MAX_TOKENS": MAX_FUSED_TOKENS,
    }
    return "\n".join(
        [
            f"// {fmt.name}",
            *(f"#define {name} {value}" for name, value in sizes.items()),
            Path(__file__).with_name("c_kernels.h").read_text("utf-8"),
            *map(_codebook, sorted(reader.codebooks, key=lambda codebook: codebook.name)),
            "FUNCTION void dequantize_piece(const GLOBAL u8 *p, u32 t, LOCAL float *w) {",
            *(f"    {statement}" for statement in reader.statements),
            "}\n",
        ]
    )


def aligned(tensor: Tensor, boundary: int) -> Tensor:
    """Return the tensor, or a copy of it if its address is no multiple of `boundary`.

    A misaligned load would end the GPU's context. Only a view at an odd offset is copied.
    """
    return tensor.clone() if tensor.data_ptr() % boundary else tensor
