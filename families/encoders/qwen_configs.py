"""The Hugging Face configs of Qwen2 and the VL models, as llama.cpp's keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..configs import Config, DecoderMapping, Shapes


class Qwen2Mapping(DecoderMapping):
    """The config of Qwen2 and Qwen2-VL. Without its tower, only the config tells the VL model."""

    def from_comfyui(self, fields: Mapping[str, Any]) -> Config:
        config = super().from_comfyui(fields)
        if sections := fields.get("rope_dims"):
            return config | {
                "model_type": "qwen2_5_vl",
                "rope_scaling": {"mrope_section": sections},
            }
        return config | {"model_type": "qwen2"}


class Qwen3VLMapping(DecoderMapping):
    """`Qwen3VLTextModel` also records how many of the tower's layers feed the language model."""

    def to_gguf(self, config: Config, shapes: Shapes) -> Config:
        layers = (config.get("vision_config") or {}).get("deepstack_visual_indexes", [])
        return super().to_gguf(config, shapes) | {"n_deepstack_layers": len(layers)}


def _tower_keys(config: Config, processor: Config, image_size: int) -> Config:
    """Return the keys of `MmprojModel.set_gguf_parameters`."""
    vision = config["vision_config"]
    sizes = {
        "projection_dim": config["hidden_size"],
        "image_size": vision.get("image_size", image_size),
        "patch_size": vision["patch_size"],
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": vision["depth"],
        "attention.head_count": vision["num_heads"],
    }
    keys: Config = {f"clip.vision.{key}": int(size) for key, size in sizes.items()}
    for name in ("image_mean", "image_std"):
        keys[f"clip.vision.{name}"] = np.array(processor[name], np.float32, ndmin=1)
    keys["clip.vision.attention.layer_norm_epsilon"] = float(config.get("rms_norm_eps", 1e-6))
    return keys | {"clip.has_vision_encoder": True}


def qwen25_tower_keys(config: Config, processor: Config) -> Config:
    """Return the keys of `Qwen2VLVisionModel`."""
    full = list(config["vision_config"]["fullatt_block_indexes"])
    period = full[0] + 1
    if full != list(range(full[0], full[-1] + 1, period)):
        raise ValueError("its layers of full attention are not evenly spaced")
    # The converter does not look into `text_config` for this tower's epsilon.
    keys = _tower_keys(
        config | ({"rms_norm_eps": 1e-6} if "text_config" in config else {}), processor, 560
    )
    return keys | {"clip.use_silu": True, "clip.vision.n_wa_pattern": period}


def qwen3_tower_keys(config: Config, processor: Config) -> Config:
    """Return the keys of `Qwen3VLVisionModel`."""
    vision = config["vision_config"]
    side = vision.get("num_position_embeddings", 2304) ** 0.5 * vision["patch_size"]
    is_deepstack = np.zeros(vision["depth"], bool)
    is_deepstack[vision["deepstack_visual_indexes"]] = True
    return _tower_keys(config, processor, int(side)) | {
        "clip.use_gelu": True,
        "clip.vision.spatial_merge_size": int(vision["spatial_merge_size"]),
        "clip.vision.is_deepstack_layers": is_deepstack,
    }
