"""A GGUF text encoder as a transformers model, with its weights still packed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..container import GGUFFile
from ..convert.read import map_weights
from ..dequant import dequantize_tensor
from ..errors import GGUFError, brief, some
from ..families import Family, gemma, llama, qwen, t5
from ..loader import StateDict, encoder_family, restore
from ..quant.tensor import is_quantized, pack_halves, with_params

Config = dict[str, Any]


def _blocks(weights: StateDict, marker: str) -> int:
    return sum(key.endswith(marker) for key in weights)


def _t5(file: GGUFFile, weights: StateDict) -> Config:
    attention, mlp = (
        "encoder.block.0.layer.0.SelfAttention.",
        "encoder.block.0.layer.1.DenseReluDense.",
    )
    buckets, heads = weights[attention + "relative_attention_bias.weight"].shape
    return {
        "vocab_size": len(weights["shared.weight"]),
        "d_model": weights["shared.weight"].shape[1],
        "d_kv": len(weights[attention + "q.weight"]) // heads,
        "d_ff": weights[mlp + "wo.weight"].shape[1],
        "num_layers": _blocks(weights, "SelfAttention.q.weight"),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "layer_norm_epsilon": file.get("{arch}.attention.layer_norm_rms_epsilon", 1e-6),
        "feed_forward_proj": "relu" if mlp + "wi.weight" in weights else "gated-gelu",
    }


def _decoder(file: GGUFFile, weights: StateDict) -> Config:
    heads = file.count("{arch}.attention.head_count")
    size = max(len(weights["layers.0.self_attn.q_proj.weight"]) // heads, 1)
    config = {
        "vocab_size": len(weights["embed_tokens.weight"]),
        "hidden_size": weights["embed_tokens.weight"].shape[1],
        "intermediate_size": len(weights["layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": _blocks(weights, "q_proj.weight"),
        "num_attention_heads": heads,
        "num_key_value_heads": len(weights["layers.0.self_attn.k_proj.weight"]) // size,
        "head_dim": size,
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


def _gemma2(file: GGUFFile, weights: StateDict) -> Config:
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


# On text alone, the three position axes of the VL models agree, and they equal the plain ones.
MODELS: dict[str, tuple[str, Callable[[GGUFFile, StateDict], Config]]] = {
    family.name: (model, config)
    for families, model, config in (
        ((t5.T5, t5.T5_UNGATED), "T5EncoderModel", _t5),
        ((t5.UMT5, t5.PILE_T5), "UMT5EncoderModel", _t5),
        ((llama.LLAMA, llama.MISTRAL), "LlamaModel", _decoder),
        ((qwen.QWEN2, qwen.QWEN2_VL), "Qwen2Model", _decoder),
        ((qwen.QWEN3, qwen.QWEN3_VL), "Qwen3Model", _decoder),
        ((gemma.GEMMA,), "GemmaModel", _decoder),
        ((gemma.GEMMA2,), "Gemma2Model", _gemma2),
    )
    for family in families
}


def supported_family(file: GGUFFile) -> Family:
    family = encoder_family(file)
    if family is None or family.name not in MODELS:
        found = f"encode does not run {family.name if family else 'files with original names'}"
        raise GGUFError(file.path, found, f"It runs {', '.join(MODELS)}. Load others in ComfyUI.")
    return family


def _in_float32(weight: Tensor) -> Tensor:
    weight = pack_halves(weight)
    return with_params(weight, orig_dtype=torch.float32) if is_quantized(weight) else weight.float()


def _on_meta(module: Any, name: str, parameter: Parameter) -> Any:
    return Parameter(parameter.to("meta"), False)


def load_model(file: GGUFFile, device: torch.device) -> Any:
    family = supported_family(file)
    weights = {key.removeprefix("model."): weight for key, weight in restore(family, file).items()}
    weights.pop("lm_head.weight", None)
    class_name, configure = MODELS[family.name]
    model_class, config = getattr(transformers, class_name), configure(file, weights)
    # Parameters get no memory. Buffers do, because their values come from the config.
    with register_module_parameter_registration_hook(_on_meta):
        model = model_class(model_class.config_class(**config, use_cache=False)).eval()
    if "shared.weight" in weights:
        weights["encoder.embed_tokens.weight"] = weights["shared.weight"]
    wanted = {
        key: parameter.shape for key, parameter in model.named_parameters(remove_duplicate=False)
    }
    if unfit := sorted(
        k for k in wanted.keys() | weights if k not in weights or weights[k].shape != wanted.get(k)
    ):
        raise GGUFError(
            file.path, f"the weights {some(unfit)} are missing or misshapen for a {class_name}"
        )
    for key, weight in weights.items():
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, Parameter(_in_float32(weight).to(device), False))
    if (
        "rope_freqs.weight" in file.tensors
    ):  # Llama 3.1's scaling, stored as a divisor per frequency.
        model.rotary_emb.inv_freq /= dequantize_tensor(
            map_weights(file)["rope_freqs.weight"], torch.float32
        )
    for path, buffer in list(model.named_buffers()):
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, buffer.to(device))
    return model


@torch.inference_mode()  # Only in this mode does a Linear reach the packed weight as one operation.
def hidden_states(model: Any, ids: list[int], layer: int = -1) -> Tensor:
    """[tokens, width]. Layer 0 is the embeddings, and only the last is normalized."""
    device = model.get_input_embeddings().weight.device
    output = model(torch.tensor([ids], device=device), output_hidden_states=layer != -1)
    return (output.last_hidden_state if layer == -1 else output.hidden_states[layer])[0].cpu()
