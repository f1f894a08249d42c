"""A fixture as Ollama's converter lays it out: one file, with the tower's original names in part.

The replacements and reshapes are those of Ollama's `convert/convert_*.go`, as of its first
releases of each model. Its own converter is a Go program, and is not run here.
"""

import numpy as np
from gguf import TokenType

from .files import Model
from .originals import original_weights

_QWEN3 = {
    "model.visual": "v",
    "patch_embed.proj": "patch_embed",
    "blocks": "blk",
    "attn.proj": "attn_out",
    "deepstack_merger_list": "deepstack_merger",
}
_REPLACEMENTS = {
    "gemma3": {
        "vision_tower.vision_model.embeddings": "v",
        "vision_tower.vision_model": "v",
        "encoder.layers": "blk",
        **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
        "self_attn.out_proj": "attn_output",
        "input_projection_weight": "input_projection.weight",
        "multi_modal_projector": "mm",
    },
    "qwen2.5-vl": {
        "visual": "v",
        "blocks": "blk",
        "attn.proj": "attn_out",
        "norm1": "ln1",
        "norm2": "ln2",
        **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    },
    "qwen3-vl": _QWEN3,
    "qwen3.5": _QWEN3,
}
NAMES = list(_REPLACEMENTS)


def _tower(name):
    for key, weight in original_weights(name).items():
        for old, new in _REPLACEMENTS[name].items():
            key = key.replace(old, new)
        if not key.startswith(("v.", "mm.")):
            continue
        if "attn.qkv" in key:
            yield from zip(
                (key.replace("attn.qkv", f"attn_{x}") for x in "qkv"), weight.chunk(3), strict=True
            )
        elif weight.ndim == 5 and name == "qwen2.5-vl":
            yield from ((f"v.patch_embd_{n}.weight", weight[:, :, n]) for n in (0, 1))
        elif weight.ndim == 5:
            yield key, weight.flatten(0, 1)
        else:
            yield key, weight + key.endswith("soft_emb_norm.weight")


def as_ollama(name, model=None):
    model = model or Model.fixture(name)
    model.tensors = {key.replace("ssm_dt.bias", "ssm_dt"): t for key, t in model.tensors.items()}
    model.tensors |= {key: weight.numpy() for key, weight in _tower(name)}
    if name == "qwen2.5-vl":
        model.metadata = {k.replace("qwen2vl.", "qwen25vl."): v for k, v in model.metadata.items()}
        model.architecture = "qwen25vl"
    if name == "qwen3.5":
        model.tensors["mtp.fc.weight"] = np.ones((32, 64), np.float32)
        model.set(attention__head_count_kv=[0, 0, 0, 2])
    if name == "gemma3":
        _forget_user_defined_pieces(model.without("add_space_prefix"))
    return model


def _forget_user_defined_pieces(model):
    scores, types = (model.metadata[f"tokenizer.ggml.{key}"][0] for key in ("scores", "token_type"))
    for token, kind in enumerate(types):
        if kind == TokenType.USER_DEFINED:
            scores[token], types[token] = 0.0, int(TokenType.NORMAL)
