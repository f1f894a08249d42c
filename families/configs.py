"""A Hugging Face config as llama.cpp's keys, in both directions, for a plain decoder.

A family that differs has a subclass in its own module.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..container import GGUFMetadata
from ..errors import GGUFError, brief

Config = dict[str, Any]
# The shape of each weight, under ComfyUI's key.
Shapes = Mapping[str, tuple[int, ...]]

_BLOCK = "model.layers.0."
EMBEDDING, OUTPUT_HEAD = "model.embed_tokens.weight", "lm_head.weight"

# llama.cpp takes any file without an output head to be tied. Ours say so where that is wrong.
TIED_KEY = "{arch}.tie_word_embeddings"


class ConfigMapping(ABC):
    """How a family's Hugging Face config is stored in a GGUF file.

    Both directions take a size from the weights if those show it, because published configs and
    files leave out whatever has its default.
    """

    @abstractmethod
    def to_gguf(self, config: Config, shapes: Shapes) -> Config:
        """Return the keys of the converter's `set_gguf_parameters`, without the architecture."""

    @abstractmethod
    def from_gguf(self, file: GGUFMetadata, shapes: Shapes) -> Config:
        """Return the arguments of the config class in transformers."""


def count_keys(shapes: Shapes, ending: str) -> int:
    return sum(key.endswith(ending) for key in shapes)


def text_config(config: Config) -> Config:
    """Flatten a multimodal model's config to that of its language model."""
    flat = config | (config.get("text_config") or {})
    return flat | {"model_type": str(flat.get("model_type")).partition("_text")[0]}


def head_size(config: Config, shapes: Shapes) -> int:
    rows = shapes[_BLOCK + "self_attn.q_proj.weight"][0]
    return int(config.get("head_dim") or rows // config["num_attention_heads"])


def rope_parameters(config: Config) -> Config:
    """Return the RoPE settings of the full-attention layers, from transformers 4's keys or 5's."""
    rope: Config = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention") or rope
    return {"rope_theta": config.get("rope_theta"), "rope_type": rope.get("type")} | rope


def sizes_to_gguf(config: Config, shapes: Shapes) -> Config:
    size = head_size(config, shapes)
    q_rows, k_rows = (shapes[f"{_BLOCK}self_attn.{x}_proj.weight"][0] for x in "qk")
    keys = {
        "block_count": config.get("num_hidden_layers") or count_keys(shapes, "q_proj.weight"),
        "context_length": int(config["max_position_embeddings"]),
        "embedding_length": config.get("hidden_size") or shapes[EMBEDDING][1],
        "feed_forward_length": shapes[_BLOCK + "mlp.up_proj.weight"][0],
        "attention.head_count": q_rows // size,
        "attention.head_count_kv": k_rows // size,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
    }
    if config.get("head_dim"):
        keys |= {"attention.key_length": size, "attention.value_length": size}
    return keys


def _sizes_from_gguf(file: GGUFMetadata, shapes: Shapes) -> Config:
    heads = file.count("{arch}.attention.head_count")
    size = max(shapes[_BLOCK + "self_attn.q_proj.weight"][0] // heads, 1)
    return {
        "vocab_size": shapes[EMBEDDING][0],
        "hidden_size": shapes[EMBEDDING][1],
        "intermediate_size": shapes[_BLOCK + "mlp.up_proj.weight"][0],
        "num_hidden_layers": count_keys(shapes, "q_proj.weight"),
        "num_attention_heads": heads,
        "num_key_value_heads": shapes[_BLOCK + "self_attn.k_proj.weight"][0] // size,
        "head_dim": size,
        "max_position_embeddings": file.count("{arch}.context_length", 8192),
        "rms_norm_eps": file.get("{arch}.attention.layer_norm_rms_epsilon", 1e-6),
        "attention_bias": _BLOCK + "self_attn.o_proj.bias" in shapes,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }


def _rope_to_gguf(config: Config) -> Config:
    keys: Config = {}
    rope = rope_parameters(config)
    kind = rope["rope_type"]
    if rope["rope_theta"]:
        keys["rope.freq_base"] = float(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    elif kind not in (None, "default", "mrope", "llama3"):
        raise ValueError(f"its RoPE scaling is '{kind}'")
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = int(rope["original_max_position_embeddings"])
        options = {
            "attention_factor": "attn_factor",
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
        }
        keys |= {f"rope.scaling.yarn_{options[k]}": float(rope[k]) for k in options if rope.get(k)}
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = np.array([*rope["mrope_section"], 0][:4], np.int32)
    return keys


def _rope_from_gguf(file: GGUFMetadata) -> Config:
    config: Config = {"rope_theta": file.get("{arch}.rope.freq_base", 10_000.0)}
    scaling = file.get("{arch}.rope.scaling.type", "none")
    if scaling == "linear":
        factor = file.get("{arch}.rope.scaling.factor", 1.0)
        config["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    elif scaling != "none":
        found = f"the model has '{brief(scaling)}' position scaling, which encode does not apply"
        raise GGUFError(file.path, found, "Load it in ComfyUI.")
    return config


@dataclass(frozen=True)
class DecoderMapping(ConfigMapping):
    """A decoder whose converter class writes no keys beyond those of `TextModel`.

    The two fields have the values that the family's config classes have in ComfyUI's `llama.py`.
    """

    transformer_type: str = "llama"
    qkv_bias: bool = False

    def to_gguf(self, config: Config, shapes: Shapes) -> Config:
        return sizes_to_gguf(config, shapes) | _rope_to_gguf(config)

    def from_gguf(self, file: GGUFMetadata, shapes: Shapes) -> Config:
        return _sizes_from_gguf(file, shapes) | _rope_from_gguf(file)

    def from_comfyui(self, fields: Mapping[str, Any]) -> Config:
        """Return the Hugging Face config for the fields of one of ComfyUI's config classes."""
        same = ("num_attention_heads", "max_position_embeddings", "rms_norm_eps", "head_dim")
        return {key: fields[key] for key in (*same, "num_hidden_layers", "rope_theta")}
