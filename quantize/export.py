"""Streams a GGUF file's weights into a safetensors file that stock ComfyUI loads.

The safetensors library wants every tensor in memory at once, so its header is written here.
"""

from __future__ import annotations

import json
from collections.abc import Iterator

import torch
from torch import Tensor

from ..container import read_gguf
from ..errors import GGUFError, brief
from ..families.detect import FileKind, identify
from ..families.mmproj import AUTO
from ..storage.new_file import new_file
from . import diffusion
from .blocks.rows import is_finite
from .model import CPU, DTYPES, Model
from .progress import Progress, counting, no_progress
from .sources import read_diffusion_model, read_whole_encoder


def _open(path: str, mmproj: str) -> Model:
    identified = identify(read_gguf(path))
    if identified.kind in (FileKind.DIFFUSION, FileKind.VACE, FileKind.UNKNOWN):
        return read_diffusion_model(identified)
    return read_whole_encoder(identified, mmproj)


def _pieces(model: Model, key: str, type_name: str) -> Iterator[Tensor]:
    weight = model.weights[key]
    if weight.holds_integers:
        yield weight.load()
        return
    for chunk in weight.chunks(CPU):
        values = model.require_finite(key, chunk).to(DTYPES[type_name])
        if not is_finite(values):
            found = f"the tensor {brief(key)} has values too large for {type_name}"
            raise GGUFError(model.path, found, "Give --dtype bfloat16.")
        yield values


def export(
    source: str,
    path: str,
    type_name: str = "F16",
    mmproj: str = AUTO,
    force: bool = False,
    progress: Progress = no_progress,
) -> None:
    """Write a GGUF file's weights as a safetensors file.

    Quantized weights get `type_name`, a key of DTYPES. The others keep their own.
    """
    if not path.lower().endswith(".safetensors"):
        raise GGUFError(path, "the output is a safetensors file", "End its name in .safetensors.")
    model = _open(source, mmproj)
    types = {
        k: w.type_name if w.type_name in DTYPES and w.scale is None else type_name
        for k, w in model.weights.items()
    }
    # With the widest first, each tensor is aligned for its type.
    keys = sorted(types, key=lambda key: -DTYPES[types[key]].itemsize)
    header: dict[str, object] = {
        "__metadata__": {"format": "pt"} | diffusion.carried_over(model.metadata)
    }
    offset = 0
    for key in keys:
        weight = model.weights[key]
        end = offset + weight.size * DTYPES[types[key]].itemsize
        header[key] = {"dtype": types[key], "shape": weight.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    advance = counting(progress, model.size)
    nbytes = 8 + len(text) + offset
    with new_file(path, nbytes, model.files, force) as partial, partial.open("wb") as output:
        output.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            for values in _pieces(model, key, types[key]):
                output.write(values.contiguous().flatten().view(torch.uint8).numpy().data)
                advance(values.numel())
