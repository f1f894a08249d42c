"""What `quantize` starts from: the fixtures' originals as users have them, and real models."""

import json

import gguf
import torch
from safetensors.torch import save_file

from fixtures.models import MODELS
from fixtures.vocabularies import SPECIAL, write_vocabulary

from .originals import FIXTURES, comfy_weights, original_weights, write_original
from .places import from_hub

# As in the published tokenizer.json of each.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "llama-bpe": _WORDS % r"\p{N}{1,3}" + _SPACES,
    "qwen2": _WORDS % r"\p{N}" + _SPACES,
    "tekken": rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,
}


def edit_json(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))


def hugging_face_folder(name, folder):
    """What the converter was given, but with the pre-tokenizer that it was only told of."""
    write_original(name, folder)
    kind = MODELS[name].vocabulary
    write_vocabulary(kind, folder, FIXTURES)
    if kind in SPECIAL and kind in PATTERNS:
        edit_json(
            folder / "tokenizer.json",
            lambda d: d["pre_tokenizer"]["pretokenizers"][0].update(
                pattern={"Regex": PATTERNS[kind]}
            ),
        )
    return folder


def vl_folder(name, folder):
    """What the converter was given for an mmproj, in bfloat16 as such models are published."""
    hugging_face_folder(name, folder)
    weights = {key: weight.bfloat16() for key, weight in original_weights(name).items()}
    save_file(weights, folder / "model.safetensors")
    images = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder


def as_wan(weights):
    """With the tensor by which ComfyUI detects Wan."""
    return weights | {"head.modulation": torch.ones(1, 2, 4)}


def as_bytes(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def comfyui_file(name, path, vocabulary=None):
    weights = comfy_weights(name)
    if vocabulary:
        weights["spiece_model"] = as_bytes((FIXTURES / "vocabularies" / vocabulary).read_bytes())
    save_file(weights, path)
    return path


def read_back(path):
    """Its keys with their types, and its tensors' types and values, by gguf-py."""
    reader = gguf.GGUFReader(path)
    fields = {key: f for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {
        t.name: (t.tensor_type.name, torch.tensor(gguf.dequantize(t.data, t.tensor_type)))
        for t in reader.tensors
    }
    return {key: (f.contents(), *f.types) for key, f in fields.items()}, tensors


def t5_base():
    files = ("config.json", "spiece.model", "tokenizer.json", "model.safetensors")
    return from_hub("google-t5/t5-base", *files)


def smollm2():
    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    return from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", *files)
