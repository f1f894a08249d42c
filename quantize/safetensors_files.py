"""Reads safetensors files and Hugging Face folders through a read-only map.

The safetensors library checks each file. Its own torch tensors would be in a private map, all of
which Windows charges as memory.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ..container import GGUFMetadata
from ..errors import GGUFError, brief, naming_lack_of_memory, some
from ..quant.mapped import Extent, MappedFile
from ..quant.tensor import StateDict
from ..storage.inputs import InputFiles
from ..storage.safetensors_stream import DTYPES
from ..weights.scales import PART_OF_A_WEIGHT, read_comfy_quant_config, separate_scales
from .model import Weight
from .shards import ShardSet, find_shards

_USE_AN_UNQUANTIZED_FILE = "Use the model's bf16, fp16 or fp8 file."


# Weight norm's two halves are ordinary parameters.
_WEIGHT_NORM = (".weight_g", ".weight_v")


class Checkpoint(NamedTuple):
    """The tensors of one model's safetensors files.

    folder: the Hugging Face folder that the files are the weights of, if they are.
    """

    tensors: StateDict
    metadata: dict[str, str]
    files: InputFiles
    folder: Path | None


def map_file(path: Path) -> tuple[StateDict, dict[str, str]]:
    """Map one file's tensors, and return them with its metadata."""
    path.stat()  # The library's error for a missing file has no errno.
    try:
        with naming_lack_of_memory(path), safe_open(path, "np"):
            mapping = MappedFile(str(path))
    except SafetensorError as error:
        found = f"this is not a whole safetensors file ({brief(error)})"
        remedy = "Download it again, as safetensors: pickles such as .ckpt and .bin are not read."
        raise GGUFError(path, found, remedy) from error
    start = 8 + int.from_bytes(mapping.map[:8], "little")
    header = json.loads(mapping.map[8:start])
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    for name, entry in header.items():
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            found = f"the tensor {brief(name)} has the type {entry['dtype']}, which is not read"
            raise GGUFError(path, found, _USE_AN_UNQUANTIZED_FILE)
        begin, end = entry["data_offsets"]
        data = Extent(mapping, start + begin, end - begin).tensor() if end > begin else None
        values = torch.empty(0, dtype=dtype) if data is None else data.view(dtype)
        tensors[name] = values.view(entry["shape"])
    return tensors, metadata


def _join(shards: ShardSet) -> tuple[StateDict, dict[str, str]]:
    """Map the shards' tensors, and refuse shards that are not of one model."""
    tensors: StateDict = {}
    metadata: dict[str, str] = {}
    remedy = "Download all the shards of one version of the model, with their index."
    for file in shards.files:
        found, its_metadata = map_file(file)
        listed = [key for key, place in shards.weight_map.items() if place == file]
        if absent := [key for key in listed if key not in found]:
            raise GGUFError(file, f"it lacks {some(absent)}, which its index lists", remedy)
        own = {key: t for key, t in found.items() if shards.weight_map.get(key, file) == file}
        if repeated := sorted(own.keys() & tensors.keys()):
            raise GGUFError(file, f"another shard has its tensors {some(repeated)} too", remedy)
        tensors |= own
        metadata |= its_metadata
    return tensors, metadata


def read_checkpoint(path: Path) -> Checkpoint:
    """Map a model's tensors, given anything that `find_shards` takes."""
    shards = find_shards(path)
    files = InputFiles.watching(shards.files) | InputFiles.named([shards.index])
    tensors, metadata = _join(shards)
    # ComfyUI's model folders hold many files, and a stray config.json is of none of them.
    folder = path if path.is_dir() else path.parent
    has_config = (path.is_dir() or shards.has_usual_names) and (folder / "config.json").is_file()
    return Checkpoint(tensors, metadata, files, folder if has_config else None)


def refuse_other_quantization(path: str, keys: Iterable[str]) -> None:
    parts = [k for k in keys if PART_OF_A_WEIGHT.search(k) and not k.endswith(_WEIGHT_NORM)]
    if parts:
        found = f"its weights depend on {some(parts)}, a quantization that cannot be undone"
        raise GGUFError(path, found, _USE_AN_UNQUANTIZED_FILE)


def with_scales(file: GGUFMetadata, tensors: StateDict, prefix: str = "") -> dict[str, Weight]:
    """Pair scaled fp8 and int8 weights with their scales, and refuse any other quantization."""
    try:
        tensors, scales = separate_scales(file, tensors, prefix)
    except GGUFError as error:
        raise GGUFError(file.path, error.found, _USE_AN_UNQUANTIZED_FILE) from error
    for layer in [key.removesuffix("comfy_quant") for key in tensors if "comfy_quant" in key]:
        config = read_comfy_quant_config(tensors[layer + "comfy_quant"])
        if config["format"] == "int8_tensorwise" and not config.get("convrot"):
            scales[layer + "weight"] = tensors.pop(layer + "weight_scale")
            del tensors[layer + "comfy_quant"]
    refuse_other_quantization(file.path, tensors)
    return {key: Weight.of(tensor, scales.get(key)) for key, tensor in tensors.items()}
