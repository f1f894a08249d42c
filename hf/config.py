"""Which transformers model runs each family, and its config from a file's metadata and shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..container import GGUFMetadata
from ..errors import GGUFError, brief
from ..families import Family
from ..families.detect import IdentifiedFile, require_text_encoder
from ..families.encoders import gemma, llama, qwen, t5
from ..quant.tensor import StateDict

Config = dict[str, Any]


def _count_keys(weights: StateDict, ending: str) -> int:
    return sum(key.endswith(ending) for key in weights)


def _t5(file: GGUFMetadata, weights: StateDict) -> Config:
    attention = "encoder.block.0.layer.0.SelfAttention."
    mlp = "encoder.block.0.layer.1.DenseReluDense."
    buckets, heads = weights[attention + "relative_attention_bias.weight"].shape
    return {
        "vocab_size": len(weights["shared.weight"]),
        "d_model": weights["shared.weight"].shape[1],
        "d_kv": len(weights[attention + "q.weight"]) // heads,
        "d_ff": weights[mlp + "wo.weight"].shape[1],
        "num_layers": _count_keys(weights, "SelfAttention.q.weight"),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "layer_norm_epsilon": file.get("{arch}.attention.layer_norm_rms_epsilon", 1e-6),
        "feed_forward_proj": "relu" if mlp + "wi.weight" in weights else "gated-gelu",
    }


def _decoder(file: GGUFMetadata, weights: StateDict) -> Config:
    heads = file.count("{arch}.attention.head_count")
    head_dim = max(len(weights["layers.0.self_attn.q_proj.weight"]) // heads, 1)
    config = {
        "vocab_size": len(weights["embed_tokens.weight"]),
        "hidden_size": weights["embed_tokens.weight"].shape[1],
        "intermediate_size": len(weights["layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": _count_keys(weights, "q_proj.weight"),
        "num_attention_heads": heads,
        "num_key_value_heads": len(weights["layers.0.self_attn.k_proj.weight"]) // head_dim,
        "head_dim": head_dim,
        "max_position_embeddings": file.count("{arch}.context_length", 8192),
        "rms_norm_eps": file.get("{arch}.attention.layer_norm_rms_epsilon", 1e-6),
        "rope_theta": file.get("{arch}.rope.freq_base", 10_000.0),
        "attention_bias": "layers.0.self_attn.o_proj.bias" in weights,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    scaling = file.get("{arch}.rope.scaling.type", "none")
    if scaling == "linear":
        config["rope_scaling"] = {
            "rope_type": "linear",
            "factor": file.get("{arch}.rope.scaling.factor", 1.0),
        }
    elif scaling != "none":
        found = f"the model has '{brief(scaling)}' position scaling, which encode does not apply"
        raise GGUFError(file.path, found, "Load it in ComfyUI.")
    return config


def _gemma2(file: GGUFMetadata, weights: StateDict) -> Config:
    config = _decoder(file, weights)
    width, heads = config["hidden_size"], config["num_attention_heads"]
    # GGUF does not record the query scale. llama.cpp knows the 27B model by its 46 layers.
    is_27b = config["num_hidden_layers"] == 46 or (width, heads) == (4608, 32)
    return config | {
        "query_pre_attn_scalar": width // heads if is_27b else config["head_dim"],
        "attn_logit_softcapping": file.get("{arch}.attn_logit_softcapping", 50.0),
        "sliding_window": file.count("{arch}.attention.sliding_window", 4096),
        "attn_implementation": "eager",  # The only one that caps the attention logits.
    }


def _gemma3(file: GGUFMetadata, weights: StateDict) -> Config:
    config = _decoder(file, weights)
    width, heads = config["hidden_size"], config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == 62
    return config | {
        "query_pre_attn_scalar": width // heads if is_27b else config["head_dim"],
        "rope_local_base_freq": file.get("{arch}.rope.freq_base_swa", 10_000.0),
        "sliding_window": file.count("{arch}.attention.sliding_window", 1024),
    }


class TransformersModel(NamedTuple):
    class_name: str
    configure: Callable[[GGUFMetadata, StateDict], Config]


# On text alone, the three position axes of the VL models agree, and they equal the plain ones.
MODELS: dict[Family, TransformersModel] = {
    t5.T5: TransformersModel("T5EncoderModel", _t5),
    t5.T5_UNGATED: TransformersModel("T5EncoderModel", _t5),
    t5.UMT5: TransformersModel("UMT5EncoderModel", _t5),
    t5.PILE_T5: TransformersModel("UMT5EncoderModel", _t5),
    llama.LLAMA: TransformersModel("LlamaModel", _decoder),
    llama.MISTRAL: TransformersModel("LlamaModel", _decoder),
    qwen.QWEN2: TransformersModel("Qwen2Model", _decoder),
    qwen.QWEN2_VL: TransformersModel("Qwen2Model", _decoder),
    qwen.QWEN3: TransformersModel("Qwen3Model", _decoder),
    qwen.QWEN3_VL: TransformersModel("Qwen3Model", _decoder),
    gemma.GEMMA: TransformersModel("GemmaModel", _decoder),
    gemma.GEMMA2: TransformersModel("Gemma2Model", _gemma2),
    gemma.GEMMA3: TransformersModel("Gemma3TextModel", _gemma3),
}


def supported_family(encoder: IdentifiedFile) -> Family:
    require_text_encoder(encoder)
    family = encoder.family
    if family is None or family not in MODELS:
        found = f"encode does not run {family.name if family else 'files with original names'}"
        known = ", ".join(family.name for family in MODELS)
        raise GGUFError(encoder.file.path, found, f"It runs {known}. Load others in ComfyUI.")
    return family
