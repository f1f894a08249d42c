"""Encoders that keep their original tensor names, which llama.cpp's converter never does."""

from __future__ import annotations

import re
from collections.abc import Collection

# Architectures that say nothing about the model.
INFORMAL_TAGS = ("", "pig", "cow", "cat")

# LTX-2's second file. Its other tensors are named like a diffusion model's.
LTX_PROJECTION = "text_embedding_projection."

# What an encoder's first block is called. Anything before that is a converter's prefix.
_FIRST_BLOCKS = {
    "text_model.encoder.layers.0.": "CLIP",
    "transformer.resblocks.0.": "OpenCLIP",
    "encoder.block.0.": "T5",
    "model.encoder.layers.0.": "T5Gemma or Jina CLIP",
    "model.language_model.layers.0.": "language model",
    "model.layers.0.": "language model",
    "layers.0.self_attn.": "language model",
    LTX_PROJECTION: "LTX projection",
}
_BARE = re.compile(r"(layers|embed_tokens|norm)\.")


def find_encoder(names: Collection[str]) -> tuple[str, str] | None:
    """What kind of encoder the names are of, and the prefix before them."""
    for first, kind in _FIRST_BLOCKS.items():
        prefixes = [name.partition(first)[0] for name in names if first in name]
        prefixes = [prefix for prefix in prefixes if prefix[-1:] in ("", ".")]
        # A language model's towers have blocks named like other encoders'.
        if prefixes := [p for p in prefixes if not re.search("vision|visual|audio", p)]:
            return kind, min(prefixes, key=len)
    return None


def comfyui_names(names: Collection[str]) -> dict[str, str]:
    _, prefix = find_encoder(names) or ("", "")
    renamed = {name: name.removeprefix(prefix) for name in names}
    found = set(renamed.values())
    # GPT-OSS, which has sinks, is the one model that ComfyUI wants without `model.`.
    if "layers.0.self_attn.q_proj.weight" in found and "layers.0.self_attn.sinks" not in found:
        return {old: "model." + new if _BARE.match(new) else new for old, new in renamed.items()}
    return renamed
