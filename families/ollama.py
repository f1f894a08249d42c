"""Ollama's files, read as llama.cpp's.

Ollama's converter makes the same changes to the values, but spells some names and keys otherwise,
and puts the vision tower in the language model's file.
"""

from __future__ import annotations

import re

from ..container import GGUFFile

# The tensors of a vision or an audio tower, in a projector's file or inside an encoder's.
TOWER = re.compile(r"(v|a|mm|model\.vision_tower)\.")

_ARCHITECTURES = {"qwen25vl": "qwen2vl"}

# The `clip.projector_type` of the tower that each architecture has. Other towers cannot be mapped.
_PROJECTOR_TYPES = {
    "gemma3": "gemma3",
    "qwen2vl": "qwen2.5vl_merger",
    "qwen3vl": "qwen3vl_merger",
    "qwen35": "qwen3vl_merger",
}

_RENAMES = {
    r"^(blk\.\d+\.ssm_dt)$": r"\1.bias",
    r"^v\.patch_embd_0\.weight$": "v.patch_embd.weight",
    r"^v\.patch_embd_1\.weight$": "v.patch_embd.weight.1",
    r"^v\.(patch_embedding|patch_embed)\.": "v.patch_embd.",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm|merger\.ln_q)\.": "v.post_ln.",
    r"^v\.merger\.(linear_fc1|mlp\.0)\.": "mm.0.",
    r"^v\.merger\.(linear_fc2|mlp\.2)\.": "mm.2.",
    r"^v\.deepstack(?:_merger)?\.(\d+)\.(?:linear_)?": r"v.deepstack.\1.",
    r"^(v\.blk\.\d+)\.(?:layer_)?norm([12])\.": r"\1.ln\2.",
    r"^(v\.blk\.\d+)\.attn_output\.": r"\1.attn_out.",
    r"^(v\.blk\.\d+)\.mlp\.(?:linear_)?fc1\.": r"\1.ffn_up.",
    r"^(v\.blk\.\d+)\.mlp\.(?:linear_)?fc2\.": r"\1.ffn_down.",
    r"^mm\.mm_": "mm.",
}


def _llama_cpp_name(name: str) -> str:
    if name.startswith(("v.", "mm.")) or name.endswith("ssm_dt"):
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
    return name


def as_llama_cpp(file: GGUFFile) -> GGUFFile:
    """Any other file comes back with the same contents."""
    if "token_embd.weight" not in file.tensors:
        return file
    metadata, stored = dict(file.metadata), file.architecture
    if architecture := _ARCHITECTURES.get(stored):
        metadata["general.architecture"] = architecture
        for key in [key for key in metadata if key.startswith(stored + ".")]:
            metadata[architecture + key.removeprefix(stored)] = metadata.pop(key)
    if stored == "gemma4" and "tokenizer.ggml.merges" in metadata:
        metadata["tokenizer.ggml.model"] = "gemma4"
    tensors = {_llama_cpp_name(name): info for name, info in file.tensors.items()}
    # A file that has a tensor under both names is refused later, for the one without a place.
    has_clash = len(tensors) < len(file.tensors)
    return GGUFFile(file.path, metadata, file.tensors if has_clash else tensors)


def tower_inside(file: GGUFFile) -> GGUFFile | None:
    """An encoder's file with the header that its tower would have as a projector (mmproj)."""
    if not any(TOWER.match(name) for name in file.tensors):
        return None
    metadata = {
        "general.architecture": "clip",
        "clip.projector_type": _PROJECTOR_TYPES.get(file.architecture, "unmapped"),
        "clip.vision.block_count": file.get("{arch}.vision.block_count", 0),
    }
    return GGUFFile(file.path, metadata, file.tensors)
