"""Checks a CPU's product with the values at which a narrow sum would saturate."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..backends.self_check import is_close, values_of
from ..formats import Format
from ..samples import random_rows
from .instructions import LARGEST
from .interface import Product

# Two steps of columns, and a claim that ends within a strip and within a vector.
_ROWS, _WIDTH = 37, 512
# In one format or another, each of these bytes makes every quant its largest or its smallest.
_EXTREME_BYTES = (0x00, 0xFF, 0x7F, 0x80, 0x77)
# Folding changes a weight by less than 1%, and a sum that saturates is far worse.
_TOLERANCE, _FOLDED_TOLERANCE = 1e-5, 0.04


def _weight(fmt: Format) -> Tensor:
    """Return packed rows. The first have equal quants, and the rest are random."""
    assert fmt.struct
    rows = random_rows(fmt.qtype, _ROWS, _WIDTH)
    for blocks, byte in zip(rows.view(fmt.struct.dtype), _EXTREME_BYTES, strict=False):
        for name in fmt.struct.fields.keys() - fmt.struct.scales.keys():
            blocks[name].view(np.uint8)[:] = byte
    return torch.from_numpy(rows)


def _tokens(count: int) -> Tensor:
    """Return tokens that rounding leaves as they are. The first two are as large as can be."""
    x = np.random.default_rng(0).integers(-LARGEST, LARGEST, (count, _WIDTH))
    x[:, ::16], x[0], x[1] = LARGEST, LARGEST, -LARGEST
    return torch.from_numpy(x.astype(np.float32))


def is_right_at_the_extremes(product: Product, fmt: Format, tokens: int, is_folded: bool) -> bool:
    x, packed = _tokens(tokens), _weight(fmt)
    found = product.linear(x, packed, None)
    expected = x.double() @ values_of(packed, fmt).double().T
    tolerance = _FOLDED_TOLERANCE if is_folded else _TOLERANCE
    # The extreme sums are so large that they would hide a fault in the others.
    parts = (np.s_[:], np.s_[2:, len(_EXTREME_BYTES) :])
    return all(is_close(found[part], expected[part], tolerance) for part in parts)
