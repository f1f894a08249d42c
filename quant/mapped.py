"""Tensors over a read-only map of a file.

A read-only map counts against neither RAM nor Windows' commit limit, so a file of any size opens.
But torch has no read-only tensors, and a write into one ends the process. Whatever may be written
to, or pinned in place, must first be given memory of its own.
"""

from __future__ import annotations

import mmap
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import naming_lack_of_memory

# The attribute that holds an `Extent`. On a storage it says "this is that part of the map", and on
# a tensor "this is a copy of it".
_EXTENT = "_lazygguf_extent"

# For `writable`: tensors this close share a map, and less than this is simply copied. Each map
# takes a file descriptor.
_GAP_BYTES, _COPY_BYTES = 1 << 20, 16 << 20


class MappedFile:
    """An open file and its read-only map.

    It stays open, and so the same file under any later name, until its last tensor is freed.
    """

    def __init__(self, path: str) -> None:
        self.path, self.lock = path, threading.Lock()
        self.handle = open(path, "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.handle.close)
        self.map = mmap.mmap(self.handle.fileno(), 0, access=mmap.ACCESS_READ)


class Extent(NamedTuple):
    """A stretch of a mapped file."""

    file: MappedFile
    offset: int
    nbytes: int

    def tensor(self) -> Tensor:
        """Return the bytes, as a storage of their own."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            data = torch.frombuffer(
                self.file.map, dtype=torch.uint8, count=self.nbytes, offset=self.offset
            )
        setattr(data.untyped_storage(), _EXTENT, self)
        return data

    def tensor_like(self, other: Tensor) -> Tensor:
        return self.tensor().view(other.dtype).view(other.shape)

    def __deepcopy__(self, memo: dict[int, object]) -> None:
        return None  # A copy of a tensor may change, and an open file cannot be copied.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # Nor does it mean anything in a pickle.


def is_mapped(tensor: Tensor) -> bool:
    return tensor.is_cpu and hasattr(tensor.untyped_storage(), _EXTENT)


def extent_of(tensor: Tensor) -> Extent | None:
    """Return where in a file the tensor's bytes lie, if it is mapped or a recorded copy."""
    if not is_mapped(tensor):
        return getattr(tensor, _EXTENT, None)
    if not tensor.is_contiguous() or not tensor.numel():
        return None
    file, start, _ = getattr(tensor.untyped_storage(), _EXTENT)
    return Extent(file, start + tensor.storage_offset() * tensor.element_size(), tensor.nbytes)


def record_source(copy: Tensor, extent: Extent | None) -> None:
    """Record what `copy` is a copy of, or with None that it has changed since."""
    setattr(copy, _EXTENT, extent)


def replace_storage(tensor: Tensor, data: Tensor) -> None:
    """Give `tensor` other data in place, so that everything that holds it follows."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = data.detach()


def give_own_memory(tensor: Tensor) -> None:
    if is_mapped(tensor):
        with torch.inference_mode(tensor.is_inference()):
            replace_storage(tensor, tensor.clone())


def _adjacent_groups(extents: dict[str, Extent]) -> Iterator[dict[str, Extent]]:
    """Yield the extents in groups, each of them one stretch of one file."""
    group: dict[str, Extent] = {}
    file, end = None, 0
    for key, extent in sorted(extents.items(), key=lambda e: (id(e[1].file), e[1].offset)):
        if group and (extent.file is not file or extent.offset > end + _GAP_BYTES):
            yield group
            group, end = {}, 0
        group[key], file, end = extent, extent.file, max(end, extent.offset + extent.nbytes)
    if group:
        yield group


def _copy_on_write(group: dict[str, Extent], weights: dict[str, Tensor]) -> dict[str, Tensor]:
    file, start, _ = next(iter(group.values()))
    start -= start % mmap.ALLOCATIONGRANULARITY
    length = max(extent.offset + extent.nbytes for extent in group.values()) - start
    if length < _COPY_BYTES:
        return {key: weights[key].clone() for key in group}
    private = mmap.mmap(file.handle.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
    return {
        key: torch.frombuffer(private, dtype=torch.uint8, count=nbytes, offset=offset - start)
        .view(weights[key].dtype)
        .view(weights[key].shape)
        for key, (_, offset, nbytes) in group.items()
    }


def writable(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict whose plain tensors may be written to, for code that we do not know.

    Only those are charged as memory, and the file never changes. Packed tensors guard themselves.
    Without the memory for that, this raises `OutOfMemory`.
    """
    mapped = {key: w for key, w in weights.items() if type(w) is Tensor and is_mapped(w)}
    extents = {key: extent for key, w in mapped.items() if (extent := extent_of(w))}
    replaced = {key: weight.clone() for key, weight in mapped.items() if key not in extents}
    for group in _adjacent_groups(extents):
        with naming_lack_of_memory(next(iter(group.values())).file.path):
            replaced |= _copy_on_write(group, weights)
    return weights | replaced
