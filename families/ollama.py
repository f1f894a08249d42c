"""Ollama's files, read as llama.cpp's.

Ollama's converter makes the same changes to the values, but spells some names and keys otherwise,
and puts the vision tower in the language model's file.
"""

from __future__ import annotations

import re

from ..container import GGUFFile
from . import FAMILIES
from .names import TOWER
from .schema import OllamaLayout

# The families of one architecture have one layout.
_LAYOUTS = {name: family.ollama for family in FAMILIES for name in family.architectures}
_ARCHITECTURES = {each.architecture: name for name, each in _LAYOUTS.items() if each.architecture}

# Ollama's spellings of the parts that towers have, whatever their family.
_TOWER_RENAMES = {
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


def _llama_cpp_name(name: str, layout: OllamaLayout) -> str:
    renames = _TOWER_RENAMES if name.startswith(("v.", "mm.")) else layout.renames
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def as_llama_cpp(file: GGUFFile) -> GGUFFile:
    """Return Ollama's file with llama.cpp's names and keys. Any other file keeps its contents."""
    if "token_embd.weight" not in file.tensors:
        return file
    metadata, stored = dict(file.metadata), file.architecture
    architecture = _ARCHITECTURES.get(stored, stored)
    if architecture != stored:
        metadata["general.architecture"] = architecture
        for key in [key for key in metadata if key.startswith(stored + ".")]:
            metadata[architecture + key.removeprefix(stored)] = metadata.pop(key)
    layout = _LAYOUTS.get(architecture, OllamaLayout())
    if layout.merges_model and "tokenizer.ggml.merges" in metadata:
        metadata["tokenizer.ggml.model"] = layout.merges_model
    tensors = {_llama_cpp_name(name, layout): info for name, info in file.tensors.items()}
    # A file that has a tensor under both names is refused later, for the one without a place.
    has_clash = len(tensors) < len(file.tensors)
    return GGUFFile(file.path, metadata, file.tensors if has_clash else tensors)


def tower_inside(file: GGUFFile) -> GGUFFile | None:
    """Return an encoder's file with the header that its tower would have as an mmproj file."""
    if not any(TOWER.match(name) for name in file.tensors):
        return None
    tower = _LAYOUTS.get(file.architecture, OllamaLayout()).tower
    metadata = {
        "general.architecture": "clip",
        "clip.projector_type": tower.projector_type if tower else "unmapped",
        "clip.vision.block_count": file.get("{arch}.vision.block_count", 0),
    }
    return GGUFFile(file.path, metadata, file.tensors)
