"""What a backend is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..formats import Format

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Kernels(Protocol):
    """A backend's kernels, as a module or an object. They get contiguous tensors on one device."""

    @property
    def FUSED_TOKENS(self) -> int:
        """The most tokens for which to call `matmul`. More go through `tiles.tiled_linear`."""

    def dequantize(self, packed: Tensor, fmt: Format, out: Tensor) -> None:
        """Fill `out`, which is [rows, width] and starts at its own storage, from [rows, bytes]."""

    def matmul(self, x: Tensor, packed: Tensor, fmt: Format) -> Tensor:
        """Return `x @ weight.T`, for `x` of [tokens, width]."""


class NotInstalled(Exception):
    """A backend lacks something optional. That is no fault, so the next is tried in silence."""


@dataclass(frozen=True)
class Backend:
    name: str
    device_type: str
    load: Callable[[], Kernels]
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
