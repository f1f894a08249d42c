"""Files of every family at full size, with the shapes of ComfyUI's own models and random blocks.

Names and the converter's steps come from the family. The small vocabulary is a test fixture's.
"""

from __future__ import annotations

import importlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from common import ROOT
from lazygguf.container import GGUFMetadata, read_gguf
from lazygguf.families import names
from lazygguf.families.detect import identify
from lazygguf.families.schema import Schema
from lazygguf.quant.samples import random_rows
from lazygguf.weights.stored import StoredWeights

_FIXTURES = ROOT / "tests/fixtures"
_MOST_BLOCKS = 64

Keys = dict[str, Any]


class Encoder(NamedTuple):
    """`model` is a class in `comfy.text_encoders`."""

    fixture: str
    loader_type: str
    model: str


ENCODERS = {
    "Llama 3.1 8B": Encoder("llama", "hidream", "llama.Llama2"),
    "Mistral Small 3 24B": Encoder("mistral", "flux2", "llama.Mistral3Small24B"),
    "Qwen2.5-VL 7B": Encoder("qwen2.5-vl", "qwen_image", "llama.Qwen25_7BVLI"),
    "Qwen3-VL 8B": Encoder("qwen3-vl", "boogu", "qwen3vl.Qwen3VL"),
    "Qwen3.5 9B": Encoder("qwen3.5", "stable_diffusion", "qwen35.Qwen35"),
    "Gemma 3 12B": Encoder("gemma3", "ltxv", "llama.Gemma3_12B"),
    "Gemma 4 E4B": Encoder("gemma4", "stable_diffusion", "gemma4.Gemma4_E4B"),
    "Gemma 4 12B": Encoder("gemma4-12b", "stable_diffusion", "gemma4.Gemma4_12B"),
    "Gemma 4 31B": Encoder("gemma4", "stable_diffusion", "gemma4.Gemma4_31B"),
    "GPT-OSS 20B": Encoder("gpt-oss", "lens", "gpt_oss.GptOssModel"),
}


def _empty_model(encoder: Encoder) -> Any:
    from comfy.ops import manual_cast

    module_name, class_name = encoder.model.split(".")
    module = importlib.import_module(f"comfy.text_encoders.{module_name}")
    model_class = getattr(module, class_name)
    if encoder.fixture == "gpt-oss":
        from lazygguf.ops import GGMLOps  # ComfyUI's plain layers have no experts.

        return model_class(module.GptOss20BConfig(), "meta", torch.float32, GGMLOps)
    if encoder.fixture == "qwen3.5":  # Smaller sizes have no heads to reorder.
        model_class = type(class_name, (model_class,), {"model_type": "qwen35_9b"})
    return model_class({}, torch.float32, "meta", manual_cast)


def _empty_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    shapes = {key: tuple(weight.shape) for key, weight in model.state_dict().items()}
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_shape"):
            shapes[f"{name}.weight"] = layer.weight_shape
    if shapes.get("model.embed_tokens.weight", (0,))[0] == 262_208:  # As Google's own Gemma 3 has.
        shapes["model.embed_tokens.weight"] = (262_144, shapes["model.embed_tokens.weight"][1])
    return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}


def _stored(schema: Schema, weights: dict[str, torch.Tensor], keys: Keys) -> StoredWeights:
    stored = StoredWeights()
    for entry in (*schema.names, *schema.optional_names):
        for block in range(_MOST_BLOCKS):
            for suffix in ("", ".weight", ".bias"):
                name = entry.format(block) + suffix
                key = names.comfyui_name(schema, name) or ""
                if (weight := weights.get(key)) is not None:
                    stored[name] = weight
    for step in schema.converter_steps:
        step.to_gguf(stored, GGUFMetadata("", keys))
    return stored


def _qtype(name: str, shape: tuple[int, ...], is_tower: bool) -> Type:
    if len(shape) < 2 or len(shape) > 3 or shape[-1] % 32 or not name.endswith("weight"):
        return Type.F32
    if is_tower:
        return Type.F32 if "position_embd" in name else Type.F16
    if "_exps" in name:
        return Type.MXFP4
    if shape[-1] % 256:
        return Type.Q8_0
    return Type.Q6_K if "token_embd" in name or "attn_v" in name else Type.Q4_K


def _noise(name: str, qtype: Type, shape: tuple[int, ...]) -> np.ndarray:
    """Return a few random rows, repeated."""
    if qtype == Type.F32:
        values = np.random.default_rng(0).uniform(0.1, 0.5, 4099).astype(np.float32)
        return np.resize(-values if name.endswith(("ssm_a", "_min")) else values, shape)
    rows = random_rows(qtype, 61, shape[-1])
    return np.resize(rows, (math.prod(shape[:-1]), rows.shape[1]))


def _write(path: Path, fixture: Path, keys: Keys, stored: StoredWeights, is_tower: bool) -> None:
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    has_audio = any(name.startswith(("a.", "mm.a.")) for name in stored)
    copied = ("tokenizer.", "clip.")
    for key, field in gguf.GGUFReader(fixture).fields.items():
        if key.startswith(copied) and key not in keys and (has_audio or "audio" not in key):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    tensors = {name: tuple(stored[name].shape) for name in sorted(stored)}
    for name, shape in tensors.items():
        qtype = _qtype(name, shape, is_tower)
        byte_shape = gguf.quant_shape_to_byte_shape(shape, qtype)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in tensors.items():
        writer.write_tensor_data(_noise(name, _qtype(name, shape, is_tower), shape))
    writer.close()


def write_encoder(folder: Path, encoder: Encoder) -> Path:
    """Write model.gguf, about as Q4_K_M mixes it, and mmproj.gguf in F16 if there is a tower."""
    fixture, model = _FIXTURES / f"{encoder.fixture}.gguf", _empty_model(encoder)
    small, config = identify(read_gguf(fixture)), getattr(model, "model", model).config
    assert small.family
    weights, architecture = _empty_weights(model), small.file.architecture
    if encoder.fixture == "qwen3.5":  # Its own files have this between the two parts of a key.
        weights |= {key.replace("model.", "model.language_model."): weights[key] for key in weights}
    sizes = {
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "ssm.group_count": getattr(config, "linear_num_key_heads", 0),
        "attention.shared_kv_layers": getattr(config, "num_kv_shared_layers", 0),
        "attention.sliding_window_pattern": [
            f"model.layers.{block}.self_attn.v_proj.weight" in weights
            for block in range(config.num_hidden_layers)
        ],
    }
    keys = {f"{architecture}.{key}": value for key, value in sizes.items()}
    keys["general.architecture"] = architecture
    _write(folder / "model.gguf", fixture, keys, _stored(small.family, weights, keys), False)
    if (fixture := _FIXTURES / "mmproj" / fixture.name).exists():
        projector = identify(read_gguf(fixture)).projector
        assert projector
        keys = {"general.architecture": "clip"}
        if layers := getattr(getattr(model, "visual", None), "deepstack_visual_indexes", None):
            keys["clip.vision.is_deepstack_layers"] = [n in layers for n in range(max(layers) + 1)]
        _write(folder / "mmproj.gguf", fixture, keys, _stored(projector, weights, keys), True)
    return folder / "model.gguf"
