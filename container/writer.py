"""Writes a GGUF file one piece of a tensor at a time. gguf-py writes the header."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType, GGUFWriter

from ..errors import StrPath
from .file import GGUFFile
from .header import Strings, TensorInfo
from .types import BLOCK_SIZES, QuantType

# Takes a tensor's name, and its bytes in any number of pieces.
WriteTensor = Callable[[str, Iterable[np.ndarray]], None]

_NUMPY_KINDS = {"u": "UINT", "i": "INT", "f": "FLOAT"}


def padded(count: int) -> int:
    return GGUFWriter.ggml_pad(count, GGUF_DEFAULT_ALIGNMENT)


def stored_bytes(shape: tuple[int, ...], qtype: QuantType) -> int:
    size, nbytes = BLOCK_SIZES[qtype]
    return math.prod(shape) // size * nbytes


def plan_file(
    path: str, metadata: dict[str, Any], tensors: Mapping[str, tuple[tuple[int, ...], QuantType]]
) -> GGUFFile:
    """Return the header of a file yet to be written. Its offsets count from the first tensor."""
    infos, offset = {}, 0
    for name, (shape, qtype) in tensors.items():
        infos[name] = TensorInfo(name, qtype, shape, path, offset, stored_bytes(shape, qtype))
        offset += padded(infos[name].nbytes)
    return GGUFFile(path, metadata, infos)


def _value_bytes(value: Any) -> int:
    if isinstance(value, Strings | np.ndarray):
        return 12 + value.nbytes
    if isinstance(value, list):  # Nested arrays, whose numbers may be written narrower.
        return 12 + sum(2 * _value_bytes(item) for item in value)
    if isinstance(value, str):
        return 8 + len(value.encode())
    if isinstance(value, np.generic):
        return value.itemsize
    if type(value) is int:
        return 4 if -(1 << 31) < value < 1 << 32 else 8
    return 1 if isinstance(value, bool) else 4


def key_bytes(key: str, value: Any) -> int:
    return 12 + len(key.encode()) + _value_bytes(value)


def planned_size(file: GGUFFile) -> int:
    """Return a planned file's size. With an empty or a nested array, it may be a little less."""
    keys = sum(key_bytes(key, value) for key, value in file.metadata.items())
    infos = sum(len(name.encode()) + 24 + 8 * len(t.shape) for name, t in file.tensors.items())
    return padded(24 + keys + infos) + sum(padded(t.nbytes) for t in file.tensors.values())


def _value_type(dtype: np.dtype[Any]) -> GGUFValueType:
    is_bool = dtype.kind == "b"
    return GGUFValueType["BOOL" if is_bool else f"{_NUMPY_KINDS[dtype.kind]}{8 * dtype.itemsize}"]


def _add_value(writer: GGUFWriter, key: str, value: Any) -> None:
    """Add a key, with a type that follows from its value.

    The reader keeps no scalar's type. llama.cpp's own are all UINT32 or FLOAT32.
    """
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, _value_type(value.dtype))
    elif isinstance(value, np.generic):
        writer.add_key_value(key, value.item(), _value_type(value.dtype))
    elif isinstance(value, Strings):
        writer.add_key_value(key, value.raw, GGUFValueType.ARRAY, GGUFValueType.STRING)
    elif isinstance(value, list):
        writer.add_array(key, [np.asarray(item).tolist() for item in value])
    elif type(value) is int and 0 <= value < 1 << 32:
        writer.add_uint32(key, value)
    elif type(value) is int and abs(value) >= 1 << 31:
        writer.add_key_value(key, value, GGUFValueType["INT64" if value < 0 else "UINT64"])
    else:
        writer.add_key_value(key, value, GGUFValueType.get_type(value))


def _write_header(path: StrPath, file: GGUFFile) -> None:
    with contextlib.closing(GGUFWriter(path, file.architecture)) as writer:
        for key, value in file.metadata.items():
            is_empty_array = isinstance(value, Strings | np.ndarray | list) and not len(value)
            if key != "general.architecture" and not is_empty_array:  # gguf-py refuses those.
                _add_value(writer, key, value)
        for name, info in file.tensors.items():
            # With any dtype but uint8, gguf-py takes the shape as that of the values.
            qtype: Any = info.qtype
            writer.add_tensor_info(name, info.shape, np.dtype(np.float32), info.nbytes, qtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


@contextlib.contextmanager
def writing(path: StrPath, file: GGUFFile) -> Iterator[WriteTensor]:
    """Write the header from `plan_file`, and yield the function that writes a tensor.

    Each tensor must be written once, in any order.
    """
    _write_header(path, file)
    waiting = dict(file.tensors)
    with open(path, "r+b") as output:
        start = padded(output.seek(0, 2))

        def write(name: str, pieces: Iterable[np.ndarray]) -> None:
            info = waiting.pop(name)
            output.seek(start + info.offset)
            written = sum(map(output.write, map(memoryview, pieces)))  # type: ignore[arg-type]
            assert written == info.nbytes, name
            output.write(bytes(padded(written) - written))

        yield write
        assert not waiting, list(waiting)
