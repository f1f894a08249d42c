"""Asks ComfyUI whether it would detect a diffusion model that is to be written."""

from __future__ import annotations

import comfy.model_detection
import torch

from ...quantize.model import Model
from ...weights.read import text_metadata
from .. import host
from ..feature import may_be_a_change

# Detection reads the values of a few small tensors, and only the shapes of the rest.
_SMALL = 1 << 16


def is_detected(model: Model) -> bool:
    host.DETECTION.require()
    state_dict = {
        name: weight.values()
        if 0 < weight.size <= _SMALL
        else torch.empty(weight.shape, device="meta")
        for name, weight in model.weights.items()
    }
    metadata = text_metadata(model.metadata)
    try:
        config = comfy.model_detection.model_config_from_unet(state_dict, "", metadata=metadata)
    except Exception as error:  # It has found one model's marker, and then misses other tensors.
        if not may_be_a_change(error):
            raise
        return False
    return config is not None
