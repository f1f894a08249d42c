"""Reads a schema's name table: which of a file's tensors are used, and under which keys."""

from __future__ import annotations

import re

from ..container import GGUFFile
from .schema import Projector, Schema

# The tensors of a vision or an audio tower, in a projector's file or inside an encoder's.
TOWER = re.compile(r"(v|a|mm|model\.vision_tower)\.")

_NUMBERED = re.compile(r"((?:\w+\.)?(?:blk|deepstack)\.)(0|[1-9][0-9]{0,8})(\..+)")


def split_block_number(name: str) -> tuple[str, int]:
    """Split `blk.3.attn_q.weight` into `blk.{}.attn_q.weight` and 3. Outside a block it is 0."""
    match = _NUMBERED.fullmatch(name)
    if match is None:
        return name, 0
    before, number, after = match.groups()
    return before + "{}" + after, int(number)


def comfyui_name(schema: Schema, name: str) -> str | None:
    """Return ComfyUI's key for one of llama.cpp's tensor names, or None if there is none."""
    pattern, block = split_block_number(name)
    layer, _, suffix = pattern.rpartition(".")
    for table in (schema.names, schema.optional_names):
        if pattern in table:
            return table[pattern].format(block)
        if layer in table and suffix in ("weight", "bias"):
            return f"{table[layer].format(block)}.{suffix}"
    return None


def stored_name(schema: Schema, key: str) -> str | None:
    """Return llama.cpp's name for one of ComfyUI's keys, whose first number is its block's."""
    # Qwen2.5-VL's merger has numbered layers, and is in no block.
    number = re.search(r"(?<=\.)(?<!merger\.mlp\.)(0|[1-9][0-9]{0,8})(?=\.)", key)
    pattern = key[: number.start()] + "{}" + key[number.end() :] if number else key
    layer, _, suffix = pattern.rpartition(".")
    for entry, named in (*schema.names.items(), *schema.optional_names.items()):
        if named == pattern or (named == layer and suffix in ("weight", "bias")):
            name = entry if named == pattern else f"{entry}.{suffix}"
            return name.format(number and number[0])
    return None


def embedding_key(schema: Schema) -> str:
    """Return ComfyUI's key for a family's token embedding."""
    return schema.names["token_embd"] + ".weight"


def embedding_length(file: GGUFFile) -> int:
    """Return the model's width. Without the key, it is that of the token embedding."""
    embedding = file.tensors.get("token_embd.weight")
    width = embedding.shape[-1] if embedding and embedding.shape else 0
    return file.get("{arch}.embedding_length", width)


def mtp_block_count(file: GGUFFile) -> int:
    """Count the last blocks that are for multi-token prediction, which ComfyUI does not run."""
    return file.get("{arch}.nextn_predict_layers", 0)


def used_tensors(schema: Schema, file: GGUFFile) -> list[str]:
    """List a file's tensors, but for those that are ignored or for multi-token prediction.

    Of a file that has both a language model and its tower, it is the schema's half.
    """
    names = [name for name in file.tensors if not re.fullmatch(schema.ignored, name)]
    if "token_embd.weight" in file.tensors:
        is_tower = isinstance(schema, Projector)
        names = [name for name in names if bool(TOWER.match(name)) == is_tower]
        names = [name for name in names if not name.startswith("mtp.")]
    if mtp_blocks := mtp_block_count(file):
        first_mtp_block = file.count("{arch}.block_count") - mtp_blocks
        return [name for name in names if split_block_number(name)[1] < first_mtp_block]
    return names
