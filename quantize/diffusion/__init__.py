"""A diffusion model as ComfyUI-GGUF's converter stores it: ComfyUI's names, without a prefix."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ...families.detect import FileKind
from ..metadata import notes_on_metadata, of_diffusion_model
from ..model import Model, Weight

# The first that any tensor's name contains gives `general.architecture`.
_ARCHITECTURES = {
    "caption_projection.0.linear.": "hidream",
    "individual_token_refiner.": "hyvid",
    "double_blocks.": "flux",
    "joint_blocks.": "sd3",
    "double_layers.": "aura",
    "adaln_modulation_mlp.": "cosmos",
    "blocks.block0.": "cosmos",
    "head.modulation": "wan",
    "patchify_proj.": "ltxv",
    "cap_embedder.": "lumina2",
    "txt_norm.": "qwen_image",
    "label_emb.": "sdxl",
    "input_blocks.": "sd1",
}
# ComfyUI-GGUF refuses any tag but those. Like lazygguf, it then lets ComfyUI detect the model.
_ANY_OTHER = "flux"


def architecture_of(names: Collection[str]) -> dict[str, Any]:
    tags = (tag for part, tag in _ARCHITECTURES.items() if any(part in name for name in names))
    return {"general.architecture": next(tags, _ANY_OTHER)}


def diffusion_model(path: str, weights: dict[str, Weight], metadata: Mapping[str, Any]) -> Model:
    tagged = architecture_of(weights) | of_diffusion_model(metadata)
    notes = notes_on_metadata(metadata, tagged)
    return Model(path, FileKind.DIFFUSION, tagged, weights, notes=notes)
