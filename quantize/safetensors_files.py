"""Reads safetensors files and Hugging Face folders through a read-only map.

The safetensors library checks each file. Its own torch tensors would be in a private map, all of
which Windows charges as memory.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ..container import GGUFMetadata
from ..errors import DOWNLOAD_AGAIN, GGUFError, brief, naming_lack_of_memory, some
from ..quant.mapped import Extent, MappedFile
from ..quant.tensor import StateDict
from ..weights.scales import PART_OF_A_WEIGHT, read_comfy_quant_config, separate_scales
from .model import DTYPES, Weight

_USE_AN_UNQUANTIZED_FILE = "Use the model's bf16, fp16 or fp8 file."

# How transformers and diffusers name a folder's weights, without `.safetensors`.
_STEMS = ("model", "diffusion_pytorch_model")
_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(.*\.safetensors)")

# Weight norm's two halves are ordinary parameters.
_WEIGHT_NORM = (".weight_g", ".weight_v")


class Checkpoint(NamedTuple):
    """The tensors of one model's safetensors files.

    folder: the Hugging Face folder that the files are the weights of, if they are.
    """

    tensors: StateDict
    metadata: dict[str, str]
    files: tuple[str, ...]
    folder: Path | None


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise GGUFError(path, f"this is not JSON ({brief(error)})", DOWNLOAD_AGAIN) from error
    if not isinstance(document, dict):
        raise GGUFError(path, "this is not a JSON object", DOWNLOAD_AGAIN)
    return document


def _with_other_shards(path: Path) -> list[Path]:
    if not (match := _SHARD.fullmatch(path.name)):
        return [path]
    stem, count, ending = match.groups()
    shards = [path.with_name(f"{stem}-{n:05}-of-{count}{ending}") for n in range(1, int(count) + 1)]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        found = f"the shards {some(missing)} are missing"
        raise GGUFError(path, found, "Download them into the same folder.")
    return shards or [path]


def _weights_file_in(folder: Path) -> Path:
    """Find a folder's one weights file, or one of its shards."""
    by_stem = {
        _SHARD.sub(r"\1\3", path.name).removesuffix(".safetensors"): path
        for path in sorted(folder.glob("*.safetensors"))
    }
    usual = [by_stem[stem] for stem in _STEMS if stem in by_stem]
    if len(candidates := usual or list(by_stem.values())) == 1:
        return candidates[0]
    if candidates:
        found = f"this folder has several models: {some(path.name for path in candidates)}"
        raise GGUFError(folder, found, "Name one of the files.")
    if parts := sorted({path.parent.name for path in folder.glob("*/*.safetensors")}):
        found = f"this folder has its models in {some(parts, 8)}"
        raise GGUFError(folder, found, "Name one of those folders.")
    found = "this folder has no safetensors file"
    raise GGUFError(folder, found, "Download the model as safetensors: pickles are not read.")


def _map_file(path: Path) -> tuple[StateDict, dict[str, str]]:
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


def read_checkpoint(path: Path) -> Checkpoint:
    """Map a model's tensors, given its folder, its file or any one of its shards."""
    first = _weights_file_in(path) if path.is_dir() else path
    files, tensors, metadata = _with_other_shards(first), {}, {}
    for file in files:
        found, its_metadata = _map_file(file)
        tensors.update(found)
        metadata.update(its_metadata)
    # ComfyUI's model folders hold many files, and a stray config.json is of none of them.
    is_its_folder = path.is_dir() or re.split(r"[.-]", first.name)[0] in _STEMS
    folder = first.parent if is_its_folder and (first.parent / "config.json").is_file() else None
    return Checkpoint(tensors, metadata, tuple(map(str, files)), folder)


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
