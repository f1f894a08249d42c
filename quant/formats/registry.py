"""The table of formats, and the decorator that adds one to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

from ...container.types import BLOCK_SIZES, QuantType
from .fields import Field, Struct
from .reader import Block, BlockValues, Reader

FormatFunction = Callable[[Reader, Block], BlockValues]


@dataclass(frozen=True, eq=False)
class Format:
    """A quant type, whose block has `size` weights in `nbytes` bytes.

    Float types have no `struct` and no `read`.
    """

    qtype: QuantType
    size: int
    nbytes: int
    struct: Struct | None = None
    read: Callable[[Reader], BlockValues] | None = None

    @property
    def name(self) -> str:
        return self.qtype.name

    def width(self, row_bytes: int) -> int:
        """Return the number of weights in a row of this many bytes."""
        return row_bytes // self.nbytes * self.size


FORMATS: dict[int, Format] = {
    qtype: Format(qtype, size=1, nbytes=2) for qtype in (Type.F16, Type.BF16)
}


def block_format(qtype: QuantType, **fields: Field) -> Callable[[FormatFunction], FormatFunction]:
    """Register the function that dequantizes `qtype`, whose block is these fields in order."""
    struct = Struct(**fields)

    def register(function: FormatFunction) -> FormatFunction:
        def read(reader: Reader) -> BlockValues:
            return function(reader, Block(reader, struct))

        FORMATS[qtype] = Format(qtype, *BLOCK_SIZES[qtype], struct, read)
        return function

    return register
