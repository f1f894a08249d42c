"""The lookup tables of the block formats, such as `iq2xxs_grid` in ggml's `ggml-common.h`.

The values come from gguf-py. A table has one row for each index.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gguf import quants

from .once import Once


def _grid(codebook: Any) -> np.ndarray:
    codebook.init_grid()
    return codebook.grid.reshape(codebook.grid_shape).astype(np.int8)


def _bits(values: np.ndarray) -> np.ndarray:
    return np.unpackbits(values[:, None], axis=1, bitorder="little").view(np.int8)


def _iq1() -> np.ndarray:
    """Grid values in eighths. Bit 11 of the index says whether 1/8 is added or taken away."""
    eighths = 8 * _grid(quants.IQ1_S)
    return np.concatenate([eighths + 1, eighths - 1])


_BYTES = np.arange(256, dtype=np.uint8)

TABLES: dict[str, Callable[[], np.ndarray]] = {
    "bits": lambda: _bits(_BYTES).view(np.uint8),
    "signs8": lambda: 1 - 2 * _bits(_BYTES),
    "signs7": lambda: 1 - 2 * _bits(np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)),
    "iq1": _iq1,
    "iq2_xxs": lambda: _grid(quants.IQ2_XXS),
    "iq2_xs": lambda: _grid(quants.IQ2_XS),
    "iq2_s": lambda: _grid(quants.IQ2_S),
    "iq3_xxs": lambda: _grid(quants.IQ3_XXS),
    "iq3_s": lambda: _grid(quants.IQ3_S),
    "iq4": lambda: np.array(quants.IQ4_NL.kvalues, np.int8)[:, None],
    "fp4": lambda: np.array(quants.MXFP4.kvalues, np.int8)[:, None],
    "e8m0": lambda: quants.MXFP4.e8m0_to_fp32_half(_BYTES)[:, None],
    "ue4m3": lambda: quants.NVFP4.ue4m3_to_fp32(_BYTES).astype(np.float32)[:, None],
}


@Once
def table(name: str, device: torch.device) -> torch.Tensor:
    """A codebook on a device, uploaded once."""
    return torch.from_numpy(np.ascontiguousarray(TABLES[name]())).to(device)
