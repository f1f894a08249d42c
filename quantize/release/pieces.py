"""The calibrated tensors of a release, on the disk until their files are written.

The prompts run once for all the types, so no file is finished before the last layer is. With these
a run that was stopped loses one tensor's work.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ...storage.atomic import remove_dead_partials, write_whole
from ...storage.fingerprints import fingerprint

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

    def _path(self, piece: Piece) -> Path:
        return self._folder / f"{fingerprint([self._recipe, piece[0], piece[1].name])}.tensor"

    def has(self, piece: Piece) -> bool:
        return self._path(piece).is_file()

    def write(self, name: str, qtype: Type, packed: Tensor) -> None:
        self._folder.mkdir(exist_ok=True)
        write_whole(self._path((name, qtype)), packed.cpu().numpy().tobytes())

    def read(self, piece: Piece) -> Tensor:
        return torch.from_numpy(np.fromfile(self._path(piece), np.uint8))

    def keep_only(self, pieces: Collection[Piece]) -> None:
        kept = set(map(self._path, pieces))
        for path in set(self._folder.glob("*.tensor")) - kept:
            path.unlink()
        remove_dead_partials(self._folder)
        remove_if_empty(self._folder)
