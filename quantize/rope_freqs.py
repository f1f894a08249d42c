"""The one tensor that llama.cpp's converter makes from a config."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..families.configs import Config, Shapes, head_size, rope_parameters


def rope_freqs(config: Config, shapes: Shapes) -> Tensor | None:
    """Return Llama 3.1's scaling as a divisor for each frequency, as `generate_extra_tensors`."""
    rope = rope_parameters(config)
    if rope["rope_type"] != "llama3":
        return None
    size = head_size(config, shapes)
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / ((1 - kept) / rope["factor"] + kept)
