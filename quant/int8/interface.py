"""What an integer product is."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor


class Product(Protocol):
    """Multiplies tokens of one dtype by packed weights of one format, on one device."""

    name: str

    def takes(self, tokens: int, rows: int, width: int) -> bool:
        """Say whether a layer of this size is for this product. Any other is multiplied exactly."""

    def linear(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias`, for a contiguous `x` of [tokens, width]."""

    def is_right(self) -> bool:
        """Check the product with the largest values that its integers can hold."""


class Unavailable(Exception):
    """The device has no integer product. The text says why, and what would enable one."""
