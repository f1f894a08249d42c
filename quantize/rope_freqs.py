"""From a Hugging Face config to the keys that llama.cpp reads.

It mirrors `set_gguf_parameters` in the converter's classes. A size that the weights show is taken
from them, because published configs leave out whatever has its default.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..families import Family
from ..families.encoders import gemma, llama, qwen, t5

Config = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]


def _block_count(shapes: Shapes, ending: str) -> int:
    return sum(key.endswith(ending) for key in shapes)


def _t5(config: Config, shapes: Shapes) -> Config:
    layer = "encoder.block.0.layer."
    buckets, heads = shapes[layer + "0.SelfAttention.relative_attention_bias.weight"]
    inner, width = shapes[layer + "0.SelfAttention.q.weight"]
    epsilon = float(config.get("layer_norm_epsilon", 1e-6))
    return {
        "context_length": int(config.get("n_positions", 512)),
        "embedding_length": width,
        "feed_forward_length": shapes[layer + "1.DenseReluDense.wo.weight"][1],
        "block_count": config.get("num_layers") or _block_count(shapes, "SelfAttention.q.weight"),
        "attention.head_count": heads,
        "attention.key_length": inner // heads,
        "attention.value_length": inner // heads,
        "attention.layer_norm_epsilon": epsilon,
        "attention.layer_norm_rms_epsilon": epsilon,
        "attention.relative_buckets_count": buckets,
    }


def _rope(config: Config) -> Config:
    """For the layers with full attention. transformers 4 and 5 spell it differently."""
    rope: Config = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention") or rope
    return {"rope_theta": config.get("rope_theta"), "rope_type": rope.get("type")} | rope


def _rope_keys(config: Config) -> Config:
    keys: Config = {}
    rope = _rope(config)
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


def _head_size(config: Config, shapes: Shapes) -> int:
    rows = shapes["model.layers.0.self_attn.q_proj.weight"][0]
    return int(config.get("head_dim") or rows // config["num_attention_heads"])


def _decoder(config: Config, shapes: Shapes) -> Config:
    head_size = _head_size(config, shapes)
    q_rows, k_rows = (shapes[f"model.layers.0.self_attn.{x}_proj.weight"][0] for x in "qk")
    keys = {
        "block_count": config.get("num_hidden_layers") or _block_count(shapes, "q_proj.weight"),
        "context_length": int(config["max_position_embeddings"]),
        "embedding_length": config.get("hidden_size") or shapes["model.embed_tokens.weight"][1],
        "feed_forward_length": shapes["model.layers.0.mlp.up_proj.weight"][0],
        "attention.head_count": q_rows // head_size,
        "attention.head_count_kv": k_rows // head_size,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
    }
    if config.get("head_dim"):
        keys |= {"attention.key_length": head_size, "attention.value_length": head_size}
    return keys


def _qwen(config: Config, shapes: Shapes) -> Config:
    return _decoder(config, shapes) | _rope_keys(config)


def _llama(config: Config, shapes: Shapes) -> Config:
    head_size = _head_size(config, shapes)
    return _qwen(config | {"head_dim": head_size}, shapes) | {
        "vocab_size": shapes["model.embed_tokens.weight"][0],
        "rope.dimension_count": head_size,
    }


def _gemma2(config: Config, shapes: Shapes) -> Config:
    return _decoder({"head_dim": 256} | config, shapes) | {
        "attn_logit_softcapping": float(config.get("attn_logit_softcapping", 50)),
        "final_logit_softcapping": float(config.get("final_logit_softcapping", 30)),
        "attention.sliding_window": int(config.get("sliding_window", 4096)),
    }


def _gemma3(config: Config, shapes: Shapes) -> Config:
    config = {"head_dim": 256, "max_position_embeddings": 131072, "rope_theta": 1e6} | config
    local = (config.get("rope_parameters") or {}).get("sliding_attention", {})
    local_base = local.get("rope_theta") or config.get("rope_local_base_freq", 10_000)
    keys = _qwen(config, shapes) | {
        "rope.freq_base_swa": float(local_base),
        "attention.sliding_window": int(config.get("sliding_window", 4096)),
    }
    if cap := config.get("final_logit_softcapping"):
        keys["final_logit_softcapping"] = float(cap)
    return keys


def rope_freqs(config: Config, shapes: Shapes) -> Tensor | None:
    """Llama 3.1's scaling as a divisor for each frequency, as in `generate_extra_tensors`."""
    rope = _rope(config)
    if rope["rope_type"] != "llama3":
        return None
    size = _head_size(config, shapes)
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / ((1 - kept) / rope["factor"] + kept)


class Architecture(NamedTuple):
    """`family` has the tensor names. `keys` gives the metadata, without the name before each."""

    name: str
    family: Family
    keys: Callable[[Config, Shapes], Config]


# By the config's `model_type`.
ARCHITECTURES = {
    **dict.fromkeys(("t5", "mt5", "umt5"), Architecture("t5encoder", t5.T5, _t5)),
    **dict.fromkeys(("llama", "mistral"), Architecture("llama", llama.LLAMA, _llama)),
    "qwen2": Architecture("qwen2", qwen.QWEN2, _qwen),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Architecture("qwen2vl", qwen.QWEN2_VL, _qwen)),
    "qwen3": Architecture("qwen3", qwen.QWEN3, _qwen),
    "gemma2": Architecture("gemma2", gemma.GEMMA2, _gemma2),
    "gemma3": Architecture("gemma3", gemma.GEMMA3, _gemma3),
}


def text_config(config: Config) -> Config:
    """A multimodal model's config, flattened to that of its language model."""
    flat = config | (config.get("text_config") or {})
    return flat | {"model_type": str(flat.get("model_type")).partition("_text")[0]}
