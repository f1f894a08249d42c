"""A text encoder's weights as llama.cpp stores them: its names, and its converter's changes."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..errors import GGUFError, brief
from ..families import Family, names
from ..vocab.write import USE_LIKE
from ..weights.stored import StoredWeights
from .model import Model, Weight


def name_in_file(family: Family, key: str) -> str:
    """Return llama.cpp's name for one of ComfyUI's keys. ROPE_FREQS has no other name."""
    return names.stored_name(family, key) or key


def convert_tensor(model: Model, name: str, tensor: Tensor) -> Tensor:
    """Apply the converter's steps to one dense tensor."""
    assert model.family
    steps, weights = model.family.converter_steps, StoredWeights({name: tensor})
    try:
        for step in steps:
            step.to_gguf(weights, model.hparams)
    except ValueError as error:
        raise GGUFError(model.path, f"a weight is misshapen: {brief(error)}", USE_LIKE) from error
    return weights[name]


def stored_weights(model: Model) -> dict[str, Weight]:
    """Return the weights as the file will have them, block by block."""
    if (family := model.family) is None:
        return dict(model.weights)

    def converted(name: str, weight: Weight) -> Weight:
        stand_in = torch.empty(weight.shape, device="meta")
        if convert_tensor(model, name, stand_in) is stand_in:
            return weight
        return replace(
            weight, load=lambda: convert_tensor(model, name, weight.values()), scale=None
        )

    weights = {name_in_file(family, key): weight for key, weight in model.weights.items()}
    order = sorted(weights, key=lambda name: ("blk." in name, names.split_block_number(name)[1]))
    return {name: converted(name, weights[name]) for name in order}
