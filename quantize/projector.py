"""The vision tower of a Hugging Face folder as an mmproj file, as llama.cpp's converter has it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..container import GGUFMetadata
from ..errors import GGUFError, brief, some
from ..families import Family, names
from ..families.configs import Config
from ..families.detect import FileKind
from ..families.original_keys import TOWER_KEY
from ..families.schema import Projector
from ..weights.stored import StoredWeights
from .model import Model, Weight
from .shards import read_json

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def _processor_config(folder: Path) -> Config:
    config: Config = {}
    for path in filter(Path.is_file, (folder / name for name in _PROCESSOR_FILES)):
        found = read_json(path)
        config |= found | (found.get("image_processor") or {})
    return config


def _converted(
    projector: Projector, hparams: GGUFMetadata, name: str, tensor: Tensor
) -> StoredWeights:
    weights = StoredWeights({name: tensor})
    for step in projector.converter_steps:
        step.to_gguf(weights, hparams)
    return weights


def _stored_weights(
    projector: Projector, hparams: GGUFMetadata, tower: Mapping[str, Weight]
) -> dict[str, Weight]:
    """Return the tower's weights under llama.cpp's names. A step may make several of one."""

    def load(name: str, weight: Weight, part: str) -> Tensor:
        return _converted(projector, hparams, name, weight.values())[part]

    in_file = {key: names.stored_name(projector, key) for key in tower}
    if unknown := [key for key, name in in_file.items() if name is None]:
        raise ValueError(f"{some(unknown)} has no place in an mmproj file")
    stored = {}
    for key, weight in tower.items():
        name, stand_in = str(in_file[key]), torch.empty(weight.shape, device="meta")
        # The weights are float32 once they are loaded.
        kind = weight.type_name if weight.scale is None else "F16"
        for part, tensor in _converted(projector, hparams, name, stand_in).items():
            loader = functools.partial(load, name, weight, part)
            stored[part] = Weight(tuple(tensor.shape), kind, loader)
    return stored


def with_projector(
    model: Model, weights: Mapping[str, Weight], folder: Path, config: Config
) -> Model:
    """Give an encoder its folder's vision tower, if that is of a kind that can be written."""
    family: Family | None = model.family
    tower = {key: weight for key, weight in weights.items() if TOWER_KEY.match(key)}
    fitting = (
        [p for p in family.projectors if p.hf_model_type == config["model_type"]] if family else []
    )
    if not tower or not fitting or not fitting[0].hf_config:
        return model
    metadata: dict[str, Any] = {"general.architecture": "clip", "general.type": "mmproj"}
    metadata["clip.projector_type"] = fitting[0].projector_type
    try:
        metadata |= fitting[0].hf_config(config, _processor_config(folder))
        stored = _stored_weights(fitting[0], GGUFMetadata(model.path, metadata), tower)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        why = f"its configs lack {error}" if isinstance(error, KeyError) else str(error)
        why = error.found if isinstance(error, GGUFError) else why
        return model.with_notes(f"no mmproj is written, because {brief(why)}.")
    return replace(model, projector=Model(model.path, FileKind.PROJECTOR, metadata, stored))


def float_mix_of(projector: Model) -> str:
    """Return the type in which the tower loses nothing, or least, as `--outtype auto` does."""
    return "BF16" if any(w.type_name == "BF16" for w in projector.weights.values()) else "F16"


def converters_types(projector: Model, mix: str) -> dict[str, Type]:
    """Return the types of `MmprojModel.tensor_force_quant` and `ModelBase.prepare_tensors`."""

    def type_of(name: str, weight: Weight) -> Type:
        if ".patch_embd.weight" in name:
            return Type.F16 if mix == "F16" else Type.F32
        return Type.F32 if len(weight.shape) < 2 or "position_embd" in name else Type[mix]

    return {name: type_of(name, weight) for name, weight in projector.weights.items()}
