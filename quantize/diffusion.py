"""A diffusion model as ComfyUI-GGUF's converter stores it: ComfyUI's names, without a prefix."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..errors import some
from ..families.detect import FileKind
from ..quant.tensor import StateDict
from ..weights.diffusion import PREDICTION_MARKERS
from .metadata import notes_on_metadata, of_diffusion_model
from .model import Model, Weight

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.")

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


def model_prefix(names: Collection[str]) -> str:
    return next((p for p in _PREFIXES if any(name.startswith(p) for name in names)), "")


def model_part(tensors: StateDict, prefix: str) -> StateDict:
    """Return the diffusion model of a whole checkpoint, without its prefix."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) or PREDICTION_MARKERS.match(name)
    }


def notes_on_the_rest(names: Collection[str]) -> tuple[str, ...]:
    prefix = model_prefix(names)
    rest = [n for n in names if not (n.startswith(prefix) or PREDICTION_MARKERS.match(n))]
    parts = sorted({name.partition(".")[0] for name in rest})
    return (f"only the diffusion model is written, without {some(parts, 5)}.",) if parts else ()


def diffusion_model(path: str, weights: dict[str, Weight], metadata: Mapping[str, Any]) -> Model:
    tags = (tag for part, tag in _ARCHITECTURES.items() if any(part in name for name in weights))
    tagged = {"general.architecture": next(tags, _ANY_OTHER)} | of_diffusion_model(metadata)
    notes = notes_on_metadata(metadata, tagged)
    return Model(path, FileKind.DIFFUSION, tagged, weights, notes=notes)
