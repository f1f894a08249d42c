"""Reads and writes importance matrices.

`llama-imatrix` writes GGUF files, and older `.dat` files, as stable-diffusion.cpp does. Ours are
such GGUF files with one more tensor for each weight, which llama.cpp passes over.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..container import Strings, read_gguf
from ..container.writer import plan_file, planned_size, writing
from ..errors import GGUFError, StrPath, brief, some
from ..storage.inputs import InputFiles
from ..storage.new_file import new_file
from ..weights.read import map_tensors
from .blocks.rows import is_finite
from .importance import Importance
from .llama_cpp_weights import name_in_file
from .model import Model, Weight

_USE_ITS_OWN = "Give an imatrix file that was made with this model."
_SQUARES, _COUNTS, _DIRECTIONS = ".in_sum2", ".counts", ".in_directions"
_MOST_DIRECTIONS = 256
_VERSION_KEY, _VERSION = "lazygguf.imatrix", 1

# Importance has the names of ComfyUI's layers, which are not those in HunyuanVideo's files.
_RENAMED_AT_LOAD = {
    "_attn_qkv.": "_attn.qkv.",
    "_attn_proj.": "_attn.proj.",
    "_mod.linear.": "_mod.lin.",
    ".modulation.linear.": ".modulation.lin.",
    "mlp.fc1.": "mlp.0.",
    "mlp.fc2.": "mlp.2.",
}


def write_imatrix(path: str, importance: Mapping[str, Importance], calls: int) -> None:
    """Write the importance that so many calls of a diffusion model gave."""
    tensors = {}
    for name, each in importance.items():
        tensors[name + _SQUARES] = each.squares[None]
        tensors[name + _COUNTS] = torch.tensor([[float(each.count)]])
        if each.directions is not None:
            tensors[name + _DIRECTIONS] = each.directions
    metadata = {
        "general.architecture": "imatrix",
        "general.type": "imatrix",
        "imatrix.datasets": Strings.of([b"sampling in ComfyUI"]),
        "imatrix.chunk_count": calls,
        "imatrix.chunk_size": 1,
        _VERSION_KEY: _VERSION,
    }
    file = plan_file(path, metadata, {n: (tuple(t.shape), Type.F32) for n, t in tensors.items()})
    with (
        new_file(path, planned_size(file), InputFiles(), force=False) as partial,
        writing(partial, file) as write,
    ):
        for name, values in tensors.items():
            write(name, [values.contiguous().numpy()])


def _read_gguf(path: StrPath) -> dict[str, Importance]:
    file = read_gguf(path)
    if file.get(_VERSION_KEY, _VERSION) > _VERSION:
        raise GGUFError(path, "a newer lazygguf has written this file", "Update lazygguf.")
    tensors = map_tensors(file)

    def values(name: str) -> Tensor | None:
        return Weight.of(tensors[name]).values().clone() if name in tensors else None

    names = [name.removesuffix(_SQUARES) for name in tensors if name.endswith(_SQUARES)]
    found = {name: (values(name + _SQUARES), values(name + _DIRECTIONS)) for name in names}
    return {name: Importance(a, b) for name, (a, b) in found.items() if a is not None}


def _read_dat(path: StrPath) -> dict[str, Importance]:
    """Read a `.dat` file: a count, then each entry's name, number of calls and values."""
    data, entries, at = np.memmap(path, mode="r").data, {}, 4
    for _ in range(struct.unpack_from("<I", data)[0]):
        (length,) = struct.unpack_from("<I", data, at)
        name, _calls, count = struct.unpack_from(f"<{length}sII", data, at + 4)
        values = np.frombuffer(data, "<f4", count, at + 12 + length)
        if not length or not count:
            raise ValueError("an entry is empty")
        entries[name.decode()] = Importance(torch.tensor(values))
        at += 12 + length + values.nbytes
    return entries


def _as_its_layer(key: str) -> str:
    for published, in_comfyui in _RENAMED_AT_LOAD.items():
        key = key.replace(published, in_comfyui)
    return key


def _in_file(model: Model, key: str) -> str:
    return name_in_file(model.family, key) if model.family else key


def _of_the_model(
    path: StrPath, entries: Mapping[str, Importance], model: Model
) -> dict[str, Importance]:
    """Return the entries of this model, by its keys.

    stable-diffusion.cpp has the diffusion model and its encoders in one file, each under a prefix.
    """
    keys = {_as_its_layer(key): key for key in model.weights}
    keys |= {name: key for key in model.weights for name in (_in_file(model, key), key)}
    by_prefix: dict[str, dict[str, Importance]] = defaultdict(dict)
    for name, entry in entries.items():
        for start in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            if key := keys.get(name[start:]):
                by_prefix[name[:start]][key] = entry
    fitting = {
        prefix: sum(_fits(entry, model.weights[key]) for key, entry in found.items())
        for prefix, found in by_prefix.items()
    }
    best = sorted(prefix for prefix in fitting if fitting[prefix] == max(fitting.values()))
    if len(best) > 1 and fitting[best[0]]:
        found = f"it has several models like this one, under {some(best)}"
        raise GGUFError(path, found, "Make an imatrix file with this model alone.")
    return by_prefix[best[0]] if best else {}


def _fits(entry: Importance, weight: Weight) -> bool:
    return len(weight.shape) > 1 and entry.squares.numel() * weight.shape[-2] == weight.size


def _is_valid(entry: Importance, width: int) -> bool:
    squares, directions = entry.squares, entry.directions
    if not (is_finite(squares) and squares.min() >= 0):
        return False
    if directions is None:
        return True
    has_its_shape = directions.shape[1:] == (width,) and 0 < len(directions) <= _MOST_DIRECTIONS
    return has_its_shape and is_finite(directions.square())


def read_imatrix(path: StrPath, model: Model) -> dict[str, Importance]:
    """Read a model's importance, by its weights' names in its file. Experts get their sum."""
    with Path(path).open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    try:
        entries = _read_gguf(path) if is_gguf else _read_dat(path)
    except GGUFError:
        raise
    except (struct.error, ValueError) as error:
        raise GGUFError(path, "this is not an importance matrix", _USE_ITS_OWN) from error
    importance = {}
    for key, entry in _of_the_model(path, entries, model).items():
        name, shape = _in_file(model, key), model.weights[key].shape
        if not _fits(entry, model.weights[key]):
            found = f"it has {entry.squares.numel()} values for {brief(name)}, of the shape {shape}"
            raise GGUFError(path, found, _USE_ITS_OWN)
        if not _is_valid(entry, shape[-1]):
            raise GGUFError(path, f"its values for {brief(name)} are not valid", _USE_ITS_OWN)
        importance[name] = Importance(entry.squares.reshape(-1, shape[-1]).sum(0), entry.directions)
    if not importance:
        raise GGUFError(path, "it has values for none of the model's tensors", _USE_ITS_OWN)
    return importance
