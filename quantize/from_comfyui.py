"""The config and tokenizer that ComfyUI has for an encoder whose file has only weights.

They are read from ComfyUI's folder as text, so the command needs none of its requirements.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .hparams import Config, Shapes

_ENCODERS = "comfy/text_encoders"

# For each `model_type`, the folder in there. Gemma's and UMT5's tokenizers are in their files.
_TOKENIZERS = {
    "t5": "t5_tokenizer",
    "umt5": "t5_pile_tokenizer",
    "llama": "llama_tokenizer",
    "qwen2": "qwen25_tokenizer",
    "qwen2_5_vl": "qwen25_tokenizer",
    "qwen3": "qwen25_tokenizer",
}
# Parts of keys that only Mistral, Qwen3-VL, Qwen3.5 and Gemma 4 have.
_OF_OTHER_FAMILIES = ("tekken", "deepstack", "linear_attn", "layer_scalar")
_PILE_T5_WIDTH, _BYT5_TOKENS = 2048, 1510


def is_comfyui(folder: Path) -> bool:
    return (folder / _ENCODERS / "llama.py").is_file()


def comfyui_around_the_pack() -> Path | None:
    """The one in whose `custom_nodes` this is."""
    return next(filter(is_comfyui, Path(__file__).absolute().parents), None)


def model_type_of(shapes: Shapes) -> str | None:
    """What the keys say, much as in `comfy.sd.detect_te_model`. None for any other encoder."""
    if "encoder.block.0.layer.0.SelfAttention.q.weight" in shapes:
        biases = sum(key.startswith("encoder.") and "attention_bias" in key for key in shapes)
        is_byt5 = shapes.get("shared.weight", (0,))[0] == _BYT5_TOKENS
        return None if is_byt5 else "umt5" if biases > 1 else "t5"

    def has(name: str) -> bool:
        return f"model.layers.0.{name}" in shapes

    is_another_family = any(marker in key for key in shapes for marker in _OF_OTHER_FAMILIES)
    if is_another_family or not has("mlp.up_proj.weight"):
        return None
    if has("post_feedforward_layernorm.weight"):
        return "gemma3" if has("self_attn.q_norm.weight") else "gemma2"
    if has("self_attn.q_norm.weight"):
        return "qwen3"
    return "qwen2" if has("self_attn.k_proj.bias") else "llama"


def as_hugging_face_config(model_type: str, fields: Mapping[str, Any]) -> Config:
    """`fields` are those of one of the config classes in ComfyUI's `llama.py`."""
    same = ("num_attention_heads", "max_position_embeddings", "rms_norm_eps", "head_dim")
    config = {key: fields[key] for key in (*same, "num_hidden_layers", "rope_theta")}
    config["model_type"] = model_type
    if fields.get("rope_dims") and model_type == "qwen2":
        config["model_type"] = "qwen2_5_vl"
        config["rope_scaling"] = {"mrope_section": fields["rope_dims"]}
    if model_type == "gemma3":
        config["rope_theta"], config["rope_local_base_freq"] = fields["rope_theta"]
        config["rope_scaling"] = {"type": "linear", "factor": fields["rope_scale"][0]}
        config["sliding_window"] = fields["sliding_attention"][0]
    return config


def _config_classes(comfyui: Path) -> list[dict[str, Any]]:
    """The constant fields of each class. Those that extend another are variants, and left out."""
    classes = []
    for node in ast.parse((comfyui / _ENCODERS / "llama.py").read_bytes()).body:
        if isinstance(node, ast.ClassDef) and not node.bases:
            fields = {}
            for line in node.body:
                if isinstance(line, ast.Assign | ast.AnnAssign) and line.value:
                    target = line.targets[0] if isinstance(line, ast.Assign) else line.target
                    with contextlib.suppress(ValueError):
                        fields[ast.unparse(target)] = ast.literal_eval(line.value)
            classes.append(fields)
    return classes


def config_in(comfyui: Path, model_type: str, shapes: Shapes) -> Config | None:
    """That of ComfyUI's language model of these sizes, if it has one."""
    mlp, width = shapes["model.layers.0.mlp.up_proj.weight"]
    wanted = {
        "hidden_size": width,
        "intermediate_size": mlp,
        "transformer_type": model_type if "gemma" in model_type else "llama",
        "qkv_bias": model_type == "qwen2",
    }
    for fields in _config_classes(comfyui):
        if wanted.items() <= fields.items():
            return as_hugging_face_config(model_type, fields)
    return None


def tokenizer_in(comfyui: Path, model_type: str, width: int) -> Path | None:
    """Of the models with UMT5's tensors, ComfyUI ships only Pile-T5's tokenizer."""
    if model_type not in _TOKENIZERS or (model_type == "umt5" and width != _PILE_T5_WIDTH):
        return None
    return comfyui / _ENCODERS / _TOKENIZERS[model_type]
