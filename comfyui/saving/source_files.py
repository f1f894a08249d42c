"""The files that a model of the graph was loaded from, which know what its loader has dropped."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...container import GGUFMetadata, is_gguf_name, part_paths, read_gguf
from ...errors import GGUFError
from ...families.configs import OUTPUT_HEAD
from ...quantize.model import Weight
from ...quantize.safetensors_files import map_file, with_scales
from ...storage.inputs import InputFiles
from .. import host


def _is_safetensors(path: str) -> bool:
    return path.lower().endswith((".safetensors", ".sft"))


def _are_the_same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one.view(torch.uint8), other.view(torch.uint8))


class SourceFiles:
    """The files of one patcher.

    There are none if one is gone, or if an old ComfyUI or another pack has loaded the model.
    """

    def __init__(self, patcher: ModelPatcher) -> None:
        _, arguments, *_ = host.patcher_init_of(patcher) or (None, ())
        first = arguments[0] if arguments else ()
        given = first if isinstance(first, list | tuple) else [first]
        paths = [os.fspath(path) for path in given if isinstance(path, str | os.PathLike)]
        self._paths = paths if all(map(os.path.isfile, paths)) else []
        self.inputs = InputFiles.watching(p for path in self._paths for p in part_paths(path))

    def metadata(self) -> dict[str, Any] | None:
        """Return the metadata of the only file, or None if there is no such file."""
        if len(self._paths) != 1:
            return None
        (path,) = self._paths
        if is_gguf_name(path):
            return read_gguf(path).metadata
        return map_file(Path(path))[1] if _is_safetensors(path) else None

    def lacks(self, layer: str, shape: tuple[int, ...]) -> bool:
        """Tell whether the files certainly lack a weight of this shape for a layer of this name."""
        stored: list[tuple[str, Sequence[int]]] = []
        for path in self._paths:
            if is_gguf_name(path):
                stored += [(name, info.shape) for name, info in read_gguf(path).tensors.items()]
            elif _is_safetensors(path):
                stored += [(name, each.shape) for name, each in map_file(Path(path))[0].items()]
            else:
                return False
        # OpenCLIP has its projection transposed, and without `.weight`.
        shapes = [
            sorted(each) for name, each in stored if name.removesuffix(".weight").endswith(layer)
        ]
        return bool(stored) and sorted(shape) not in shapes

    def untied_head(self, shape: tuple[int, ...]) -> Weight | None:
        """Return a file's output head of this shape, unless it is a copy of the embedding."""
        for path in filter(_is_safetensors, self._paths):
            tensors, metadata = map_file(Path(path))
            fitting = {key: each for key, each in tensors.items() if tuple(each.shape) == shape}
            key = next((key for key in fitting if key.endswith(OUTPUT_HEAD)), None)
            if key is None:
                continue
            embeddings = (each for name, each in fitting.items() if "embed_tokens" in name)
            if any(_are_the_same(fitting[key], each) for each in embeddings):
                return None
            prefix = key.removesuffix("weight")
            layer = {name: each for name, each in tensors.items() if name.startswith(prefix)}
            try:
                return with_scales(GGUFMetadata(path, metadata), layer)[key]
            except GGUFError:  # Its quantization cannot be undone.
                return None
        return None
