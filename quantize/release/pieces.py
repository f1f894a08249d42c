"""The tensors of a release that are quantized already, so that none is quantized twice.

The prompts run once for all the types, so no file is finished before the last layer is. Until then
each calibrated tensor is a file of its own, and a run that was stopped loses one tensor's work.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ...container import GGUFFile, TensorInfo
from ...quant.mapped import Extent, MappedFile
from ...storage.atomic import remove_dead_partials, write_whole
from ...storage.fingerprints import fingerprint
from ..blocks.packing import QUANTIZERS

FOLDER = ".lazygguf-calibrated"

# A tensor's name in the file, and its type.
Piece = tuple[str, Type]


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


class Pieces:
    """The tensors of one calibration, which `recipe` is a digest of."""

    def __init__(self, release: Path, recipe: str) -> None:
        self._folder, self._recipe = release / FOLDER, recipe
        self._in_files: dict[Piece, TensorInfo] = {}

    def _path(self, piece: Piece) -> Path:
        return self._folder / f"{fingerprint([self._recipe, piece[0], piece[1].name])}.tensor"

    def has(self, piece: Piece) -> bool:
        return self._path(piece).is_file()

    def write(self, name: str, qtype: Type, packed: Tensor) -> None:
        self._folder.mkdir(exist_ok=True)
        write_whole(self._path((name, qtype)), packed.cpu().numpy().tobytes())

    def add_those_of(self, file: GGUFFile) -> None:
        """Remember the quantized tensors of a file that this run has written."""
        packed = (info for info in file.tensors.values() if info.qtype in QUANTIZERS)
        self._in_files |= {(info.name, Type(info.qtype)): info for info in packed}

    def read(self, piece: Piece) -> Tensor | None:
        """Return a tensor's bytes, or None if it is yet to be quantized."""
        if info := self._in_files.get(piece):
            return Extent(MappedFile(info.path), info.offset, info.nbytes).tensor()
        if not self.has(piece):
            return None
        return torch.from_numpy(np.fromfile(self._path(piece), np.uint8))

    def keep_only(self, pieces: Collection[Piece]) -> None:
        kept = set(map(self._path, pieces))
        for path in set(self._folder.glob("*.tensor")) - kept:
            path.unlink()
        remove_dead_partials(self._folder)
        remove_if_empty(self._folder)
