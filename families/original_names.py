"""Encoders that keep their original tensor names, which llama.cpp's converter never does."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

# These values of `general.architecture` say nothing about the model.
INFORMAL_TAGS = ("", "pig", "cow", "cat")

# This marks LTX-2's second file, whose other tensors are named like a diffusion model's.
LTX_PROJECTION = "text_embedding_projection."

_BARE_LAYERS = "layers.0.self_attn."

# An encoder is known by the name of its first block. What stands before that is a writer's prefix.
_FIRST_BLOCKS = {
    "thinker.layers.0.": "language model",
    "text_model.encoder.layers.0.": "CLIP",
    "transformer.resblocks.0.": "OpenCLIP",
    "encoder.block.0.": "T5",
    "model.encoder.layers.0.": "T5Gemma or Jina CLIP",
    "model.language_model.layers.0.": "language model",
    "model.layers.0.": "language model",
    _BARE_LAYERS: "language model",
    LTX_PROJECTION: "LTX projection",
}
_TOWER = re.compile("vision|visual|audio|connector")
_DECODER_PART = re.compile(r"(layers|embed_tokens|norm)\.")


class OriginalEncoder(NamedTuple):
    kind: str
    prefix: str


def find_encoder(names: Collection[str]) -> OriginalEncoder | None:
    for first, kind in _FIRST_BLOCKS.items():
        prefixes = [name.partition(first)[0] for name in names if first in name]
        prefixes = [prefix for prefix in prefixes if not prefix or prefix.endswith(".")]
        # A language model's towers and connectors have blocks named like other encoders'.
        prefixes = [prefix for prefix in prefixes if not _TOWER.search(prefix)]
        if prefixes:
            prefix = min(prefixes, key=len)
            # ACE-Step 1.5's diffusion model has such layers under `decoder.`, but no tokens.
            if first == _BARE_LAYERS and prefix and f"{prefix}embed_tokens.weight" not in names:
                continue
            return OriginalEncoder(kind, prefix)
    return None


def comfyui_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """Map each stored name to ComfyUI's key."""
    renamed = {name: name.removeprefix(prefix) for name in names}
    found = set(renamed.values())
    # GPT-OSS, which has sinks, is the one model that ComfyUI wants without `model.`.
    if "layers.0.self_attn.q_proj.weight" in found and "layers.0.self_attn.sinks" not in found:
        return {
            old: "model." + new if _DECODER_PART.match(new) else new for old, new in renamed.items()
        }
    return renamed
