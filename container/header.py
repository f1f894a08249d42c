"""Reads one file's header in one pass, as ggml's `gguf_init_from_file` does.

gguf-py has a reader too, but it takes many seconds over a large vocabulary.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gguf import GGUFValueType

from ..errors import DOWNLOAD_AGAIN, GGUFError, brief, naming_lack_of_memory
from . import limits
from .signature import check_signature
from .types import BLOCK_SIZES, QuantType, quant_type

_CODES = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}
_LENGTH = struct.Struct("<Q").unpack_from
_DAMAGED = (
    "The file is damaged: download it again. If its SHA-256 is that of the download page, it was "
    "published so, and you need another conversion."
)


class Strings(Sequence[str]):
    """An array of strings, left as the file's bytes until it is read."""

    def __init__(self, data: bytes, count: int) -> None:
        self._data, self._count = data, count

    @classmethod
    def of(cls, items: Sequence[bytes]) -> Strings:
        return cls(b"".join([struct.pack("<Q", len(item)) + item for item in items]), len(items))

    @property
    def nbytes(self) -> int:
        return len(self._data)

    @cached_property
    def raw(self) -> list[bytes]:
        data, at, items = self._data, 0, []
        for _ in range(self._count):
            start = at + 8
            at = start + _LENGTH(data, at)[0]
            items.append(data[start:at])
        return items

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return (item.decode(errors="replace") for item in self.raw)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self.raw[index].decode(errors="replace")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{self._count} strings>"


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's entry in the header.

    `shape` is in torch's order, and `offset` counts from the start of the file at `path`.
    """

    name: str
    qtype: QuantType
    shape: tuple[int, ...]
    path: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Header:
    """The header of one file on disk.

    Metadata values are Python scalars, NumPy arrays, `Strings`, or lists of arrays.
    """

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


class _Parser:
    def __init__(self, path: str, data: mmap.mmap) -> None:
        self.has_weights = True
        self.path, self.data, self.at = path, data, 8
        self.strings_seen = self.arrays_seen = 0

    def damaged(self, found: str) -> GGUFError:
        return GGUFError(self.path, found, _DAMAGED)

    def within_limit(self, value: int, limit: int, what: str) -> int:
        if value > limit:
            raise self.damaged(f"{what} is {value}, past the limit of {limit}")
        return value

    def require_bytes(self, end: int) -> None:
        self.within_limit(end, limits.HEADER_BYTES, "the header's size in bytes")
        if end > len(self.data):
            raise GGUFError(
                self.path,
                f"the file is cut short in its header: expected at least {end} bytes, "
                f"found {len(self.data)}",
                DOWNLOAD_AGAIN,
            )

    def take(self, count: int) -> bytes:
        self.require_bytes(self.at + count)
        self.at += count
        return self.data[self.at - count : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def string(self, limit: int, what: str) -> str:
        return self.take(self.within_limit(self.number("<Q"), limit, what)).decode(errors="replace")

    def strings(self, count: int) -> Strings:
        self.strings_seen += count
        self.within_limit(self.strings_seen, limits.LIST_LENGTH, "the number of strings in arrays")
        data, at, longest = self.data, self.at, limits.STRING_BYTES
        last = min(len(data), limits.HEADER_BYTES) - 8
        # A vocabulary has up to 260,000 strings, so this loop makes no call that it can avoid.
        for _ in range(count):
            if at > last:
                self.require_bytes(at + 8)
            (length,) = _LENGTH(data, at)
            if length > longest:
                self.within_limit(length, longest, "a string's length")
            at += 8 + length
        return Strings(self.take(at - self.at), count)

    def value(self, kind: int, key: str, depth: int = 0) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string(limits.STRING_BYTES, f"the string length of {brief(key)}")
        if kind != GGUFValueType.ARRAY:
            return self.number(self.struct_code(kind, key))
        self.within_limit(depth + 1, limits.NESTING, f"the array nesting of {brief(key)}")
        kind, count = self.number("<I"), self.number("<Q")
        self.within_limit(count, limits.ARRAY_LENGTH, f"the array length of {brief(key)}")
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind == GGUFValueType.ARRAY:
            self.arrays_seen += count
            self.within_limit(self.arrays_seen, limits.NESTED_ARRAYS, "the number of nested arrays")
            return [self.value(kind, key, depth + 1) for _ in range(count)]
        dtype = np.dtype(self.struct_code(kind, key))
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def struct_code(self, kind: Any, key: str) -> str:
        if kind not in _CODES:
            raise self.damaged(f"the key {brief(key)} has the unknown value type {kind}")
        return _CODES[kind]

    def tensor_info(self) -> tuple[str, QuantType, tuple[int, ...], int, int]:
        """Read a tensor's name, type, shape, offset within the data, and size."""
        name = self.string(limits.NAME_BYTES, "a tensor name's length")
        rank = self.within_limit(
            self.number("<I"), limits.DIMENSIONS, "a tensor's number of dimensions"
        )
        *sizes, number, offset = struct.unpack(f"<{rank}QIQ", self.take(8 * rank + 12))
        if number not in BLOCK_SIZES:
            found = f"the tensor {brief(name)} has the unknown quant type {number}"
            raise GGUFError(self.path, found, "Download another quantization, such as Q4_K_M.")
        qtype = quant_type(number)
        size, nbytes = BLOCK_SIZES[qtype]
        if (row := sizes[0] if sizes else 1) % size:
            raise self.damaged(
                f"the tensor {brief(name)} has rows of {row} weights, "
                f"which is not whole {qtype.name} blocks of {size}"
            )
        self.within_limit(
            math.prod(filter(None, sizes)), limits.ELEMENTS, "a tensor's number of weights"
        )
        return name, qtype, tuple(reversed(sizes)), offset, math.prod(sizes) // size * nbytes

    def tensors(self, count: int, alignment: Any) -> dict[str, TensorInfo]:
        if type(alignment) is not int or alignment < 1:
            raise self.damaged(f"general.alignment is {brief(alignment)}, not a positive integer")
        self.within_limit(alignment, limits.ALIGNMENT, "general.alignment")
        entries = [self.tensor_info() for _ in range(count)]
        start, tensors = self.at + -self.at % alignment, {}
        for name, qtype, shape, offset, nbytes in entries:
            if name in tensors:
                raise self.damaged(f"the tensor name {brief(name)} is a duplicate")
            if offset % alignment:
                raise self.damaged(f"the tensor {brief(name)} is not aligned to {alignment} bytes")
            tensors[name] = TensorInfo(name, qtype, shape, self.path, start + offset, nbytes)
        if self.has_weights:
            self.check_extents(tensors, start, alignment)
        return tensors

    def check_extents(self, tensors: dict[str, TensorInfo], end: int, alignment: int) -> None:
        size, previous = len(self.data), ""
        stored = sorted((t for t in tensors.values() if t.nbytes), key=lambda t: t.offset)
        for tensor in stored:
            if tensor.offset < end:
                raise self.damaged(
                    f"the tensors {brief(previous)} and {brief(tensor.name)} overlap"
                )
            if tensor.offset - end >= alignment and tensor.offset + tensor.nbytes > size >= end:
                raise self.damaged(
                    f"the tensor {brief(tensor.name)} is out of range: it starts at byte "
                    f"{tensor.offset} of a file of {size} bytes"
                )
            end, previous = tensor.offset + tensor.nbytes, tensor.name
        if stored and end > size:
            found = f"the file is cut short in its weights: expected {end} bytes, found {size}"
            raise GGUFError(self.path, found, DOWNLOAD_AGAIN)

    def tensor_count(self) -> int:
        return self.within_limit(self.number("<Q"), limits.TENSORS, "the number of tensors")

    def key_values(self) -> Iterator[tuple[str, Any]]:
        for _ in range(self.within_limit(self.number("<Q"), limits.KEYS, "the number of keys")):
            key = self.string(limits.NAME_BYTES, "a key's length")
            yield key, self.value(self.number("<I"), key)

    def header(self) -> Header:
        tensor_count = self.tensor_count()
        metadata: dict[str, Any] = {}
        for key, value in self.key_values():
            if key in metadata:
                raise self.damaged(f"the key {brief(key)} is a duplicate")
            metadata[key] = value
        return Header(metadata, self.tensors(tensor_count, metadata.get("general.alignment", 32)))


@contextlib.contextmanager
def _parsing(path: str) -> Iterator[_Parser]:
    try:
        with naming_lack_of_memory(path), open(path, "rb") as file:
            check_signature(path, file.read(1024))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield _Parser(path, data)
    except OSError as error:
        what = "the link leads to a file that" if os.path.islink(path) else "the file"
        found = f"{what} cannot be read ({error.strerror})"
        raise GGUFError(path, found, "Check the path and its permissions.") from error


def read_header(path: str, has_weights: bool = True) -> Header:
    """Read a file's header. A file that is being written has no weights yet."""
    with _parsing(path) as parser:
        parser.has_weights = has_weights
        return parser.header()


def read_architecture(path: str) -> str:
    """Read only `general.architecture`, which comes before the vocabulary. Empty if absent."""
    with _parsing(path) as parser:
        parser.tensor_count()
        for key, value in parser.key_values():
            if key == "general.architecture":
                return str(value)
    return ""
