"""The models, quant types, tokenizers and limits that releases have documented as loading."""

import json

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf import dequant, loader
from lazygguf.container import limits
from support.files import Model
from support.originals import FIXTURES

# By a fixture of the family and the real model's width: its types in the single loader, and in
# the dual one. An empty string is "any", and None that the loader does not take it.
CLIP_TYPES = {
    ("t5", 4096): ("chroma pixart ltxv mochi cogvideox hidream", "flux sd3"),
    ("t5-v1.0", 1024): ("cosmos", None),
    ("t5-v1.0", 768): ("stable_audio", None),
    ("umt5", 4096): ("wan", None),
    ("umt5", 768): ("ace", None),
    ("pile-t5", 2048): ("", None),
    ("llama", 4096): ("hidream", "hunyuan_video"),
    ("mistral", 5120): ("flux2", None),
    ("ministral", 3072): ("", None),
    ("qwen2", 2048): ("omnigen2", None),
    ("qwen2.5-vl", 2048): ("omnigen2", None),
    ("qwen2.5-vl", 3584): (
        "qwen_image longcat_image",
        "hunyuan_image hunyuan_video_15 kandinsky5 kandinsky5_image",
    ),
    ("qwen3", 1024): ("", "ace"),
    ("qwen3", 2048): ("ovis", None),
    ("qwen3", 2560): ("lumina2 flux2", None),
    ("qwen3", 4096): ("flux2", None),
    ("qwen3-vl", 2560): ("krea2 mage flux3 fibo2", None),
    ("qwen3-vl", 4096): ("ideogram4 boogu joyimage qwen_image", None),
    ("qwen3-vl", 5120): ("minimax", None),
    **{("qwen3.5", width): ("", None) for width in (1024, 2048, 2560, 5120)},
    ("qwen3.5", 4096): ("moss_image pan2", None),
    ("gemma2", 2304): ("lumina2 pixeldit", None),
    ("gemma3", 2560): ("lumina2", "newbie"),
    ("gemma3", 3840): (None, "ltxv"),
    **{("gemma4", width): ("", None) for width in (1536, 2560, 5376)},
    ("gemma4-12b", 3840): ("", "ltxv"),
    ("gpt-oss", 2880): ("lens", None),
}

# ggml's number for each, and its weights and bytes in a block. gguf-py lacks the newest.
QUANT_TYPES = {
    "Q1_0": (41, 128, 18),
    "Q2_0": (42, 64, 18),
    "Q4_0": (2, 32, 18),
    "Q4_1": (3, 32, 20),
    "Q5_0": (6, 32, 22),
    "Q5_1": (7, 32, 24),
    "Q8_0": (8, 32, 34),
    "Q2_K": (10, 256, 84),
    "Q3_K": (11, 256, 110),
    "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176),
    "Q6_K": (14, 256, 210),
    "IQ1_S": (19, 256, 50),
    "IQ1_M": (29, 256, 56),
    "IQ2_XXS": (16, 256, 66),
    "IQ2_XS": (17, 256, 74),
    "IQ2_S": (22, 256, 82),
    "IQ3_XXS": (18, 256, 98),
    "IQ3_S": (21, 256, 110),
    "IQ4_NL": (20, 32, 18),
    "IQ4_XS": (23, 256, 136),
    "TQ1_0": (34, 256, 54),
    "TQ2_0": (35, 256, 66),
    "MXFP4": (39, 32, 17),
    "NVFP4": (40, 64, 36),
}

PRE_TOKENIZERS = [
    *("gpt-2", "falcon", "mpt", "starcoder", "refact", "deepseek-llm", "deepseek-coder", "smollm"),
    *("qwen2", "qwen35", "gpt-4o", "llama-bpe", "tekken", "command-r", "dbrx", "llama3", "pixtral"),
]

LIMITS = {
    "KEYS": 65_536,
    "TENSORS": 131_072,
    "NAME_BYTES": 1024,
    "STRING_BYTES": 67_108_864,
    "ARRAY_LENGTH": 67_108_864,
    "LIST_LENGTH": 2_097_152,
    "NESTED_ARRAYS": 65_536,
    "NESTING": 4,
    "DIMENSIONS": 8,
    "ELEMENTS": 1_099_511_627_776,
    "HEADER_BYTES": 268_435_456,
    "ALIGNMENT": 16_777_216,
    "PARTS": 1024,
    "BLOCKS": 16_384,
}


@pytest.mark.parametrize("name", dict.fromkeys(name for name, _ in CLIP_TYPES))
def test_inspect_gives_each_encoders_loader_and_types(name, command, tmp_path):
    model = Model.fixture(name)
    for width in (width for fixture, width in CLIP_TYPES if fixture == name):
        path = model.set(embedding_length=width).write(tmp_path / f"{width}.gguf")
        found = {}
        for use in json.loads(command("inspect", "--json", path)[1])["uses"]:
            found.setdefault(use["node"], set()).update(use["types"])
        loaders = ("CLIPLoaderGGUF", "DualCLIPLoaderGGUF")
        for node, types in zip(loaders, CLIP_TYPES[name, width], strict=True):
            assert types is None or set(types.split()) <= found[node], (width, node)


@pytest.mark.parametrize("name", QUANT_TYPES)
def test_each_quant_type_loads_packed(name, fresh_choices, monkeypatch, tmp_path):
    """tests/quant compares the values."""
    monkeypatch.setenv("LAZYGGUF_KERNELS", "torch")  # So that nothing is compiled.
    number, size, nbytes = QUANT_TYPES[name]
    path = Model(None, {}, {"w": np.zeros((1, 256), np.float32)}).write(tmp_path / "m.gguf")
    described_as_f32 = (256).to_bytes(8, "little") + (1).to_bytes(8, "little") + bytes([Type.F32])
    path.write_bytes(
        path.read_bytes().replace(described_as_f32, described_as_f32[:-1] + bytes([number]))
    )
    weight = loader.gguf_sd_loader(path)[0]["w"]
    assert (weight.tensor_type.name, weight.nbytes) == (name, 256 // size * nbytes)
    assert torch.equal(dequant.dequantize_tensor(weight, torch.float32), torch.zeros(1, 256))


def ids_and_back(command, path, text):
    (found,) = json.loads(command("tokenize", "--json", path, text)[1])
    return command("detokenize", path, *found["ids"])[1].strip()


@pytest.mark.parametrize("name", ["t5", "gemma2", "gemma4"], ids=["t5", "llama", "gemma4"])
def test_each_kind_of_tokenizer(name, command):
    assert ids_and_back(command, FIXTURES / f"{name}.gguf", "a red fox") == "a red fox"


def test_the_rwkv_tokenizer(command, tmp_path):
    metadata = {"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.tokens": ["<s>", "a", " ", "fox"]}
    path = Model("rwkv7", metadata).write(tmp_path / "m.gguf")
    assert ids_and_back(command, path, "a fox") == "a fox"


def test_each_pre_tokenizer_of_gpt2(command, tmp_path):
    model = Model.fixture("llama").without(r"\.weight")
    for name in PRE_TOKENIZERS:
        model.metadata["tokenizer.ggml.pre"] = name
        path = model.write(tmp_path / f"{name}.gguf")
        assert ids_and_back(command, path, "a red fox") == "a red fox", name


def test_no_limit_is_lower():
    assert [name for name, value in LIMITS.items() if getattr(limits, name) < value] == []
