"""The formats' codebooks as tensors."""

from __future__ import annotations

import numpy as np
import torch

from . import lasting
from .formats.reader import Codebook
from .once import Once


@Once
def on_device(codebook: Codebook, device: torch.device) -> torch.Tensor:
    """Return the codebook's rows on a device, to which they are uploaded once."""
    with lasting.allocation():
        return torch.from_numpy(np.ascontiguousarray(codebook.rows())).to(device)
