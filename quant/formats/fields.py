"""The types of a block's fields, and the struct that says where each field lies."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np


class Field:
    """`count` little-endian numbers of one of NumPy's types."""

    def __init__(self, code: str, count: int) -> None:
        self.item, self.count = np.dtype(code), count


def u8(count: int) -> Field:
    return Field("u1", count)


def u16(count: int) -> Field:
    return Field("<u2", count)


def u32(count: int) -> Field:
    return Field("<u4", count)


class ScaleField(Field, ABC):
    """A field that holds floats. The damage check and the random samples go by these fields.

    In both methods, `stored` is this field of some blocks, as [blocks, count].
    """

    @abstractmethod
    def largest(self, stored: np.ndarray) -> float:
        """Return a bound on the magnitude of the scales, or infinity if one is not finite."""

    @abstractmethod
    def store(self, stored: np.ndarray, scales: np.ndarray) -> None:
        """Write `scales`, which has the same shape, as nearly as the field can hold them."""


class Half(ScaleField):
    """One float16."""

    def __init__(self) -> None:
        super().__init__("<f2", 1)

    def largest(self, stored: np.ndarray) -> float:
        # Without its sign, a float's bit pattern grows with its size, and integers compare faster.
        largest = float((stored.view(np.uint16) & 0x7FFF).max().view(np.float16))
        return np.inf if np.isnan(largest) else largest

    def store(self, stored: np.ndarray, scales: np.ndarray) -> None:
        stored[:] = scales


half = Half()


class Struct:
    """A block's fields in order, with no padding.

    `dtype` is the same struct for NumPy, so `data.view(struct.dtype)["d"]` reads or writes scales.
    """

    def __init__(self, **fields: Field) -> None:
        self.fields = fields
        self.dtype = np.dtype([(name, f.item, (f.count,)) for name, f in fields.items()])
        self.scales = {name: f for name, f in fields.items() if isinstance(f, ScaleField)}

    def offset(self, name: str) -> int:
        assert self.dtype.fields is not None
        return self.dtype.fields[name][1]
