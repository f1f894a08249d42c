"""GGUF files as state dicts. Needs no ComfyUI."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import vocab
from .container import GGUFFile, read_gguf
from .convert.read import map_weights
from .convert.steps import STEPS, fold_scales
from .dequant import dequantize_tensor
from .errors import GGUFError, StrPath, brief, naming_lack_of_memory, some
from .families import FAMILIES, Family, Scheme, find_family, names, original, qwen
from .families import mmproj as pairing
from .families.detect import FileKind, contents_of, misplaced
from .quant.mapped import writable

StateDict = dict[str, Tensor]

AUTO, NONE = "auto", "none"


@dataclass(frozen=True)
class Encoder:
    """A loaded text encoder. `family` is None if the file kept its original names."""

    file: GGUFFile
    family: Family | None
    projector: GGUFFile | None
    weights: StateDict


def restore(scheme: Scheme, file: GGUFFile) -> StateDict:
    """A file's weights as they were before llama.cpp's converter, under their old names."""
    names.check(scheme, file)
    stored = map_weights(file)
    weights = {name: stored[name] for name in names.used_tensors(scheme, file)}
    try:
        with naming_lack_of_memory(file.path):
            fold_scales(weights)
            for step in scheme.undo:
                STEPS[step](weights, file)
    except GGUFError:
        raise
    except KeyError as error:
        raise GGUFError(
            file.path, f"this {scheme.name} file is missing the weights {error}"
        ) from error
    except (ValueError, IndexError, TypeError, RuntimeError) as error:  # How torch refuses shapes.
        raise GGUFError(file.path, f"a weight is misshapen: {brief(error, 200)}") from error
    renamed = {name: names.original_name(scheme, name) for name in weights}
    if unknown := [name for name, new in renamed.items() if new is None]:
        raise GGUFError(
            file.path,
            f"the tensors {some(unknown)} have no place in a {scheme.name} model",
            "Use a GGUF of the plain model, made by llama.cpp's converter.",
        )
    return {new: weights[name] for name, new in renamed.items() if new}


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _with_original_names(file: GGUFFile) -> StateDict:
    stored = map_weights(file)
    weights = {new: stored[name] for name, new in original.comfyui_names(stored).items()}
    for key in weights.keys() & vocab.PAYLOADS.keys():  # Stored as numbers of any type.
        weights[key] = dequantize_tensor(weights[key]).flatten().long().to(torch.uint8)
    return weights


def _tower_markers(width: int) -> StateDict:
    """Without these two keys ComfyUI takes Qwen3-VL for Qwen3. They never run."""
    merged, zero = 4096 if width == 2560 else 4608, torch.zeros(())
    return {
        "visual.deepstack_merger_list.0.norm.weight": zero.expand(merged),
        "visual.merger.linear_fc2.weight": zero.expand(width, merged),
    }


def is_placeholder(weight: Tensor) -> bool:
    return weight.numel() > 1 and not any(weight.stride())


def encoder_family(file: GGUFFile) -> Family | None:
    """The family of a text encoder, or None if it kept its original names. Refuses all else."""
    contents, family = contents_of(file), find_family(file)
    if contents not in (FileKind.ENCODER, FileKind.UNKNOWN):
        raise misplaced(file.path, contents, FileKind.ENCODER)
    informal = (
        file.architecture in original.INFORMAL_TAGS
        and contents == FileKind.UNKNOWN
        and file.tensors
    )
    if family or informal or original.find_encoder(file.tensors):
        return family
    known = ", ".join(dict.fromkeys(name for f in FAMILIES for name in f.architectures))
    found = f"the architecture '{brief(file.architecture)}' is of an unknown family"
    raise GGUFError(file.path, found, f"lazygguf reads text encoders of the architectures {known}.")


def load_encoder(file: GGUFFile, projector: GGUFFile | None = None) -> Encoder:
    family = encoder_family(file)
    if family is None:
        return Encoder(file, None, None, _with_original_names(file))
    weights, width = restore(family, file), names.width(file)
    if projector:
        tower = restore(pairing.check_pair(family, file, projector), projector)
    else:
        tower = _tower_markers(width) if family is qwen.QWEN3_VL else {}
    weights.update({family.tower_prefix(width) + name: weight for name, weight in tower.items()})
    if family.payload:
        weights[family.payload] = _as_tensor(vocab.payload(file, family.payload))
    return Encoder(file, family, projector, weights)


def gguf_clip_loader(path: StrPath, mmproj: StrPath | None = AUTO) -> StateDict:
    """A text encoder under ComfyUI's key names, with its tokenizer where ComfyUI wants one.

    `mmproj` is a projector's path, "auto" to look in the encoder's folder, or None or "none".
    """
    file, projector = read_gguf(path), None
    if mmproj == AUTO:
        if family := encoder_family(file):
            projector = pairing.choose_projector(file, pairing.fitting_projectors(family, file))
    elif mmproj is not None and mmproj != NONE:
        projector = read_gguf(mmproj)
    with naming_lack_of_memory(path):
        return writable(load_encoder(file, projector).weights)


def gguf_sd_loader(path: StrPath) -> tuple[StateDict, dict[str, Any]]:
    """Any GGUF's tensors under their stored names, and `{"metadata": ..., "arch_str": ...}`.

    Arrays of numbers come as lists. Arrays of strings are sequences that decode when first read.
    """
    file = read_gguf(path)
    metadata = {key: _plain(value) for key, value in file.metadata.items()}
    with naming_lack_of_memory(path):
        weights = writable(map_weights(file))
    return weights, {"metadata": metadata, "arch_str": file.architecture or None}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
