"""The integer product on a CPU, by kernels that llvmlite compiles for this processor."""

from __future__ import annotations

import torch
from torch import Tensor

from ..allocator import empty_floats, keep_freed_memory
from ..backends.llvm_processors import host
from ..backends.llvm_runtime import compiled, run
from ..formats import Format
from . import dots, tiles
from .extremes import is_right_at_the_extremes
from .instructions import IntegerUnit, unit_of
from .layout import FOLDED_RUN, own_layout, tile_layout
from .rows import format_module

# Up to so many, each token has its own dot products, and no quant is stored.
DOT_TOKENS = 3
# The most tokens for one job. DEPTH columns of them stay in the second-level cache.
MOST_TOKENS = 256
# The claims for each thread: several, so that none works alone for long.
_DOT_CLAIMS, _TILE_CLAIMS = 4, 8


class CpuProduct:
    """Multiplies float32 tokens by the weights of one format."""

    def __init__(self, fmt: Format, unit: IntegerUnit | None = None) -> None:
        keep_freed_memory()  # With products this quick, page faults would be a sixth of an encode.
        unit = unit or unit_of(host())
        self.name, self.fmt, self.layout = unit.name, fmt, tile_layout(fmt, unit)
        self._dot = compiled("dot", format_module, fmt, unit)
        self._unpack = compiled("unpack", format_module, fmt, unit)
        self._dots = compiled("dot", dots.dot_driver, own_layout(fmt, unit).run)
        self._round = compiled("round", tiles.tile_drivers, self.layout)
        self._matmul = compiled("matmul", tiles.tile_drivers, self.layout)

    def takes(self, tokens: int, rows: int, width: int) -> bool:
        return True

    def is_right(self) -> bool:
        """Check the dot products, a last tile of one group, and tiles of the greatest width."""
        unit = self.layout.unit
        for tokens in (DOT_TOKENS, DOT_TOKENS + 1, 2 * unit.lanes * unit.vectors - 1):
            is_folded = tokens > DOT_TOKENS and self.layout.run == FOLDED_RUN
            if not is_right_at_the_extremes(self, self.fmt, tokens, is_folded):
                return False
        return True

    def linear(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        (tokens, width), (rows, row_bytes) = x.shape, packed.shape
        out, threads = empty_floats(tokens, rows), torch.get_num_threads()
        job = {"packed": packed.data_ptr(), "total": rows, "row_bytes": row_bytes, "width": width}
        if tokens <= DOT_TOKENS:
            scratch = x.new_empty(threads * tokens * width * dots.BYTES_PER_COLUMN // 4)
            # Memory is the limit here, and each claim starts with nothing fetched. So they are few.
            job.update(claim=-(-rows // (_DOT_CLAIMS * threads)))
            job.update(x=x.data_ptr(), tokens=tokens, out=out.data_ptr())
            run(self._dots, threads, **job, function=self._dot, scratch=scratch.data_ptr())
            return out if bias is None else out.add_(bias)
        steps = -(-rows // (_TILE_CLAIMS * threads * tiles.CLAIM_STEP))
        claim = min(tiles.LARGEST_CLAIM, steps * tiles.CLAIM_STEP)
        most = min(tokens, MOST_TOKENS)
        rounded = x.new_empty(tiles.rounded_size(self.layout, most, width))
        scratch = x.new_empty(threads, tiles.scratch_size(self.layout, most))
        job.update(claim=claim, function=self._unpack, rounded=rounded.data_ptr())
        job.update(scratch=scratch.data_ptr(), scratch_size=scratch.shape[1])
        if bias is not None:
            bias = bias.to(x).expand(rows).contiguous()
            job.update(bias=bias.data_ptr())
        rounding = {"claim": self.layout.unit.lanes, "width": width, "rounded": job["rounded"]}
        for first in range(0, tokens, most):
            count = min(most, tokens - first)
            run(self._round, threads, **rounding, total=count, x=x[first].data_ptr())
            run(self._matmul, threads, **job, tokens=count, out=out[first].data_ptr())
        return out
