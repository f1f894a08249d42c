"""Reads an open file to find its damage: a few samples, or one tensor from end to end."""

from __future__ import annotations

import io
import mmap
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from ..container import GGUFFile, TensorInfo
from ..container.types import BLOCK_SIZES
from ..errors import GGUFError
from .finding import Finding
from .scales import judge_values
from .zeros import IMPOSSIBLE_RUN, SHORTEST_RUN, ZeroRuns, places_of_zeros

# Each sample costs a seek, so a small file gets fewer.
_FEWEST_SAMPLES, _MOST_SAMPLES, _BYTES_PER_SAMPLE = 4, 32, 32 << 20
_SAMPLE_BYTES = 64

# Samples this far apart miss no hole of 4 MiB.
_SAMPLE_GAP = (4 << 20) - SHORTEST_RUN

# So much is mapped at a time, and so much of that stays in the processor's cache for two passes.
_WINDOW_BYTES, _PIECE_BYTES = 64 << 20, 4 << 20

# Windows takes a fault for each page of a new map. There, pieces are read into one buffer.
_buffers = threading.local()


class OpenFile(Protocol):
    """A file to scan. Its lock is held to seek and read, because ComfyUI shares the handle."""

    @property
    def path(self) -> str: ...

    @property
    def handle(self) -> io.FileIO: ...

    @property
    def lock(self) -> threading.Lock: ...


class _FileBytes:
    def __init__(self, file: OpenFile) -> None:
        self._file = file

    def _require(self, end: int) -> None:
        if os.fstat(self._file.handle.fileno()).st_size < end:
            found = "the file was overwritten while it was in use"
            raise GGUFError(self._file.path, found, "Wait until it is complete, and load it again.")

    def read(self, at: int, count: int) -> np.ndarray:
        self._require(at + count)
        with self._file.lock:
            self._file.handle.seek(at)
            return np.frombuffer(self._file.handle.read(count), np.uint8)

    def piece(self, at: int, count: int) -> np.ndarray:
        """Read some bytes into this thread's buffer, where they stay until its next piece."""
        self._require(at + count)
        if not hasattr(_buffers, "piece"):
            _buffers.piece = np.empty(_PIECE_BYTES, np.uint8)
        with self._file.lock:
            self._file.handle.seek(at)
            return _buffers.piece[: self._file.handle.readinto(_buffers.piece[:count])]

    def window(self, at: int, count: int) -> np.ndarray:
        """Map some bytes by themselves, so that their pages leave this process when freed."""
        self._require(at + count)
        skipped, descriptor = at % mmap.ALLOCATIONGRANULARITY, self._file.handle.fileno()
        data = mmap.mmap(descriptor, skipped + count, access=mmap.ACCESS_READ, offset=at - skipped)
        return np.frombuffer(data, np.uint8, offset=skipped)


class Scanner:
    """A search of one file on disk.

    It ends with a hole of an impossible length, past which there may be many more gigabytes of
    zeros. From then on, each scan reports that hole and reads nothing.
    """

    def __init__(self, file: GGUFFile, opened: OpenFile) -> None:
        self._bytes = _FileBytes(opened)
        self._zeros = ZeroRuns(file, opened.path, self._bytes.read)
        self._last_run: tuple[range, Finding | None] = (range(0), None)

    @property
    def tensors(self) -> list[TensorInfo]:
        """The tensors, in the file's order."""
        return self._zeros.tensors

    @property
    def _last_word(self) -> Finding | None:
        run, finding = self._last_run
        return finding if len(run) >= IMPOSSIBLE_RUN else None

    def _judge_zeros(self, places: Iterable[int]) -> Iterator[Finding]:
        for at in places:
            run, finding = self._last_run
            if at not in run and not self._last_word:
                run = self._zeros.run_around(at)
                finding = self._zeros.judge(run)
                self._last_run = (run, finding)
            if finding:
                yield finding
            if self._last_word:
                return

    def _sample(self, span: range, gap: int) -> Iterator[Finding]:
        """Look for zeros every `gap` bytes of the span, and at both its ends."""
        size = min(_SAMPLE_BYTES, len(span))
        places = [*span[: len(span) - size : gap], span.stop - size] if span else []
        return self._judge_zeros(at for at in places if not self._bytes.read(at, size).any())

    def sample_file(self) -> Iterator[Finding]:
        span = self._zeros.span
        count = min(max(len(span) // _BYTES_PER_SAMPLE, _FEWEST_SAMPLES), _MOST_SAMPLES)
        return self._sample(span, len(span) // count + 1)

    def sample_tensor(self, info: TensorInfo) -> Iterator[Finding]:
        return self._sample(range(info.offset, info.offset + info.nbytes), _SAMPLE_GAP)

    def scan_tensor(self, info: TensorInfo) -> Iterator[Finding]:
        """Read all of a tensor, and yield its damage. One finding may come several times."""
        block = BLOCK_SIZES[info.qtype][1]
        window_bytes, piece_bytes = _WINDOW_BYTES // block * block, _PIECE_BYTES // block * block
        fetch, end = self._bytes.window, info.offset + info.nbytes
        if sys.platform == "win32":
            fetch, window_bytes = self._bytes.piece, piece_bytes
        for start in range(info.offset, end, window_bytes):
            if finding := self._last_word:
                yield finding
                return
            count = min(window_bytes, end - start)
            data = (self._bytes.read if count < 1 << 16 else fetch)(start, count)
            for at in range(0, count, piece_bytes):
                if finding := judge_values(info, data[at : at + piece_bytes]):
                    yield finding
            yield from self._judge_zeros(start + at for at in places_of_zeros(data))
