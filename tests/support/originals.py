"""The tiny original models behind the fixtures. Their weights follow from their names."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fixtures.models import MODELS

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The models that have an adapter in `fixtures/lora`: one for each kind of converter step.
LORAS, LORA_ALPHA = ("llama", "gemma2", "qwen3.5", "t5-v1.0"), 3


def seeded(name, shape):
    """Random values that float16 and bfloat16 both hold exactly, norms and biases included."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith(("_min", "_max")):
        values = (2 + abs(values)) * (1 if name.endswith("_max") else -1)
    elif len(shape) > 1:
        values = values / np.sqrt(np.prod(shape[1:]))
    else:
        values = values / 4 + (0 if name.endswith("bias") else 0.75)
    return torch.tensor(np.round(values * 512) / 512).bfloat16().float()


def manifest(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def original_weights(name):
    return {key: seeded(key, shape) for key, shape in manifest(name)["shapes"].items()}


def write_original(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(manifest(name)["config"]))
    save_file(original_weights(name), folder / "model.safetensors", {"format": "pt"})
    return folder


def peft_lora(name, rank=2):
    """A LoRA of the model's layers, embedding and norms in PEFT's format, and what it adds to them.

    It leaves out the layers that llama.cpp's converter cannot take.
    """
    adapter, differences = {}, {}
    for key, weight in original_weights(name).items():
        layer = "base_model.model." + key.removesuffix(".weight")
        if key.endswith("input_layernorm.weight") and name != "qwen3.5":
            adapter[layer + ".weight"] = seeded("trained " + key, weight.shape)
            differences[key] = adapter[layer + ".weight"] - weight
        elif re.search(r"(_proj|in_proj_\w+|embed_tokens|Attention\.[qv])\.weight$", key):
            if re.search(r"visual|^mtp|^decoder|out_proj", key):
                continue
            down = seeded("A " + key, (rank, weight.shape[1]))
            up = seeded("B " + key, (len(weight), rank)) / 4
            differences[key] = LORA_ALPHA / rank * up @ down
            if "embed_tokens" in key:
                adapter[layer + ".lora_embedding_A"] = up.T.contiguous()
                adapter[layer + ".lora_embedding_B"] = down.T.contiguous()
            else:
                adapter[layer + ".lora_A.weight"], adapter[layer + ".lora_B.weight"] = down, up
    return adapter, differences


def original_model(name, folder):
    import transformers

    config, folder = manifest(name)["config"], write_original(name, folder / name)
    class_name, options = config["architectures"][0], {"dtype": torch.float32}
    if not hasattr(transformers, class_name):
        pytest.skip(f"this transformers has no {class_name}")
    if transformers.__version__.startswith("4."):
        (folder / "config.json").write_text(json.dumps(for_transformers_4(config)))
        options = {"torch_dtype": torch.float32}
    model_class = getattr(transformers, class_name)
    return model_class.from_pretrained(folder, attn_implementation="eager", **options).eval()


def body_of(original):
    """The part of an original model that gives the hidden states."""
    return getattr(original, "encoder", None) or original.base_model


def for_transformers_4(config):
    """transformers 5 wrote the configs. It nests a VL model's text part, and the RoPE settings."""
    outer = dict(config)
    flat = outer.pop("text_config", {}) | outer
    rope = dict(flat.pop("rope_parameters", {}))
    if rope:
        flat |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    return flat


def projector_of(name):
    path = FIXTURES / "mmproj" / f"{name}.gguf"
    return path if path.exists() else None


def comfy_key(name, key):
    for old, new in MODELS[name].comfyui_prefixes.items():
        key = new + key.removeprefix(old) if key.startswith(old) else key
    return key


def comfy_weights(name):
    """The original weights under ComfyUI's names, without those that no encoder uses."""
    weights = {}
    for key, weight in original_weights(name).items():
        if key.startswith(MODELS[name].not_loaded):
            continue
        key = comfy_key(name, key)
        if ".experts." in key:  # transformers has [expert, in, out].
            key, weight = (
                (key.replace("_bias", ".bias"), weight)
                if "_bias" in key
                else (key + ".weight", weight.mT)
            )
        weights[key] = weight.contiguous()
    return weights
