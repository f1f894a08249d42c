"""What a format's function works with: a backend's `Reader`, a block's fields and codebooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from .fields import Struct, half

# A backend's vector: bytes (whose arithmetic wraps), 32-bit integers or floats.
Vector = Any


@dataclass(frozen=True)
class Codebook:
    """A lookup table, such as `iq2xxs_grid` in ggml's `ggml-common.h`.

    name: for the generated C.
    rows: builds the table, at its first use. It has 16 rows of one byte, or any other number of
        rows that are each 4 bytes, 8 bytes or one float32.
    """

    name: str
    rows: Callable[[], np.ndarray]


def bits_of(values: np.ndarray) -> np.ndarray:
    """Return a row of eight bits for each byte, the lowest bit first."""
    return np.unpackbits(values.astype(np.uint8)[:, None], axis=1, bitorder="little")


class Reader(Protocol):
    """What a backend offers a format. Vectors also have Python's operators and `[..., slice]`."""

    def bytes(self, at: int, count: int) -> Vector: ...

    def ints(self, at: int, count: int, size: int) -> Vector:
        """Read little-endian integers of 2 or 4 bytes, as 32-bit integers."""

    def half(self, at: int) -> Vector:
        """Read one float16, as a float."""

    def fields(self, x: Vector, width: int, shifts: Sequence[int], span: int) -> Vector:
        """Cut `x` into runs of `span`; each run gives, shift by shift, `width` bits per entry."""

    def lookup(self, codebook: Codebook, index: Vector) -> Vector:
        """Join the codebook's rows at these indices."""

    def join(self, *parts: Vector) -> Vector: ...

    def to_int32(self, x: Vector) -> Vector:
        """Widen unsigned bytes to 32-bit integers."""

    def to_float(self, x: Vector) -> Vector:
        """Convert integers to floats. Bytes count as signed."""

    def as_half(self, x: Vector) -> Vector:
        """Return the floats whose float16 bit patterns `x` holds."""


class Block:
    """The fields of one block as attributes. Each is read when it is named."""

    def __init__(self, reader: Reader, struct: Struct) -> None:
        self._reader, self._struct = reader, struct

    def __getattr__(self, name: str) -> Vector:
        if name not in self._struct.fields:
            raise AttributeError(name)
        field, offset = self._struct.fields[name], self._struct.offset(name)
        if field is half:
            return self._reader.half(offset)
        if field.item.itemsize == 1:
            return self._reader.bytes(offset, field.count)
        return self._reader.ints(offset, field.count, field.item.itemsize)


class BlockValues(NamedTuple):
    """One integer per weight; each scale and offset covers an equal run of them."""

    q: Vector
    scale: Vector
    offset: Vector | None = None


def unpack(r: Reader, data: Vector, bits: int, span: int = 1) -> Vector:
    """Cut bytes into values of `bits` bits. Each run of `span` bytes gives its low bits first."""
    return r.fields(data, bits, range(0, 8, bits), span)
