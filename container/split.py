"""Cuts a planned file into parts, as `llama-gguf-split --split-max-size` does."""

from __future__ import annotations

import numpy as np

from ..errors import GGUFError
from .file import GGUFFile
from .header import TensorInfo
from .writer import padded, plan_file

# All parts are open while they are written, and macOS lets a process have 256 open files.
MOST_PARTS = 99
# No part's own header and keys take more than this, besides the entries of its tensors.
PART_BYTES = 512


def split_file(file: GGUFFile, path: str, most_bytes: int | None) -> list[GGUFFile]:
    """Return the parts of a file that is to be at `path`, each with its own path.

    Only the tensors count towards `most_bytes`, and a larger tensor gets a part of its own. A file
    that needs only one part keeps its name.
    """
    groups: list[list[TensorInfo]] = [[]]
    nbytes = 0
    for info in file.tensors.values():
        if most_bytes is not None and groups[-1] and nbytes + padded(info.nbytes) > most_bytes:
            groups.append([])
            nbytes = 0
        groups[-1].append(info)
        nbytes += padded(info.nbytes)
    if len(groups) == 1:
        return [GGUFFile(path, file.metadata, file.tensors)]
    if len(groups) > MOST_PARTS:
        found = f"it would have {len(groups)} parts, past the limit of {MOST_PARTS}"
        raise GGUFError(path, found, "Give a larger --split-max-size.")
    parts = []
    for number, group in enumerate(groups):
        metadata = {"general.architecture": file.architecture} if number else file.metadata
        # llama.cpp reads these keys only in these types.
        keys = {
            "split.no": np.uint16(number),
            "split.count": np.uint16(len(groups)),
            "split.tensors.count": np.int32(len(file.tensors)),
        }
        name = f"{path[: -len('.gguf')]}-{number + 1:05}-of-{len(groups):05}.gguf"
        tensors = {info.name: (info.shape, info.qtype) for info in group}
        parts.append(plan_file(name, {**metadata, **keys}, tensors))
    return parts
