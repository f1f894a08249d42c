"""Spares large temporary tensors on the CPU the cost of fresh pages."""

from __future__ import annotations

import numpy as np
import torch

# glibc maps a larger block afresh for each use.
_LARGEST_REUSED = 32 << 20


def keep_freed_memory() -> None:
    """Have glibc reuse one step's temporary tensors for the next.

    It hands free memory back to the system beyond twice the largest block that it has freed, and
    counts blocks only up to 32 MiB. So it is shown one of almost that size, which is never touched.
    """
    torch.empty(_LARGEST_REUSED - (1 << 20), dtype=torch.uint8, device="cpu")


def empty_floats(rows: int, columns: int) -> torch.Tensor:
    """Return an empty float32 matrix. One too large to be reused gets huge pages, through NumPy."""
    if rows * columns * 4 < _LARGEST_REUSED:
        return torch.empty(rows, columns, dtype=torch.float32, device="cpu")
    return torch.from_numpy(np.empty((rows, columns), np.float32))
