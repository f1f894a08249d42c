"""Reads the importance matrices of `llama-imatrix`: its GGUF files, and its older `.dat` files."""

from __future__ import annotations

import logging
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..container import read_gguf
from ..errors import GGUFError, StrPath, brief, printable, some
from ..weights.read import map_tensors
from .model import Weight

logger = logging.getLogger("lazygguf")

_USE_ITS_OWN = "Give the file that llama-imatrix wrote for this model."


def _read_gguf(path: StrPath) -> dict[str, Tensor]:
    tensors = map_tensors(read_gguf(path))
    sums = [name for name in tensors if name.endswith(".in_sum2")]
    return {name.removesuffix(".in_sum2"): Weight.of(tensors[name]).values() for name in sums}


def _read_dat(path: StrPath) -> dict[str, Tensor]:
    """Read a `.dat` file: a count, then each entry's name, number of calls and values."""
    data, entries, at = np.memmap(path, mode="r").data, {}, 4
    for _ in range(struct.unpack_from("<I", data)[0]):
        (length,) = struct.unpack_from("<I", data, at)
        name, _calls, count = struct.unpack_from(f"<{length}sII", data, at + 4)
        values = np.frombuffer(data, "<f4", count, at + 12 + length)
        if not length or not count:
            raise ValueError("an entry is empty")
        entries[name.decode()], at = torch.tensor(values), at + 12 + length + values.nbytes
    return entries


def read_imatrix(path: StrPath, weights: Mapping[str, Weight]) -> dict[str, Tensor]:
    """Read the importance of each column of the `weights` covered. Experts get their sum."""
    with Path(path).open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    try:
        entries = _read_gguf(path) if is_gguf else _read_dat(path)
    except GGUFError:
        raise
    except (struct.error, ValueError) as error:
        raise GGUFError(path, "this is not an importance matrix", _USE_ITS_OWN) from error
    importance = {}
    for name in entries.keys() & weights.keys():
        values, shape = entries[name], weights[name].shape
        if len(shape) < 2 or values.numel() != weights[name].size // shape[-2]:
            found = f"it has {values.numel()} values for {brief(name)}, of the shape {shape}"
            raise GGUFError(path, found, _USE_ITS_OWN)
        if not (values.isfinite() & (values >= 0)).all():
            raise GGUFError(path, f"its values for {brief(name)} are not valid", _USE_ITS_OWN)
        importance[name] = values.reshape(-1, shape[-1]).sum(0)
    if not importance:
        raise GGUFError(path, "it has values for none of the model's tensors", _USE_ITS_OWN)
    matrices = [
        n for n, w in weights.items() if "blk." in n and len(w.shape) > 1 and "rel_b" not in n
    ]
    if absent := [name for name in matrices if name not in importance]:
        logger.warning("lazygguf: %s has no values for %s.", printable(str(path)), some(absent))
    return importance
