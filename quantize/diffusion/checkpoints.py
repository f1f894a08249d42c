"""Takes the diffusion model out of a whole checkpoint, whatever its prefix."""

from __future__ import annotations

import re
from collections.abc import Collection

from ...errors import GGUFError, StrPath, some
from ...families.detect import FileKind, kind_by_names
from ...families.diffusion_names import diffusion_prefixes
from ...quant.tensor import StateDict
from ...weights.diffusion import BESIDE_THE_MODEL
from .diffusers_names import diffusers_prefixes

# ComfyUI takes the first of these that a checkpoint has.
_USUAL_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "net.")
# What may lie beside a model that has no prefix.
_OTHER_PART = re.compile(
    r"(first_stage_model|(audio_)?vae|vocoder|cond_stage_model|conditioner|text_encoders?(_\d)?"
    r"|text_embedding_projection|model_ema|ema)\."
)


def model_prefix(path: StrPath, names: Collection[str]) -> str | None:
    """Return the diffusion model's prefix, or None if the names show no such model."""
    found = diffusion_prefixes(names) | diffusers_prefixes(names)
    # A part of a model may look like a whole one.
    outer = sorted(p for p in found if not any(p.startswith(q) and p != q for q in found))
    if len(outer) == 1:
        return outer[0]
    # A language model has this prefix too.
    last = ["model."] if outer or kind_by_names(names) == FileKind.DIFFUSION else []
    for prefix in (*_USUAL_PREFIXES, *last):
        if prefix in outer or (not outer and any(name.startswith(prefix) for name in names)):
            return prefix
    if outer:
        found_text = f"it holds several diffusion models, under {some(outer)}"
        raise GGUFError(path, found_text, "Use a file that holds only one of them.")
    return None


def _is_taken(name: str, prefix: str) -> bool:
    is_inside = name.startswith(prefix) if prefix else not _OTHER_PART.match(name)
    return is_inside or bool(BESIDE_THE_MODEL.match(name))


def model_part(tensors: StateDict, prefix: str) -> StateDict:
    """Return the diffusion model of a whole checkpoint, without its prefix."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if _is_taken(name, prefix)
    }


def notes_on_the_rest(names: Collection[str], prefix: str) -> tuple[str, ...]:
    parts = sorted({name.partition(".")[0] for name in names if not _is_taken(name, prefix)})
    return (f"only the diffusion model is written, without {some(parts, 5)}.",) if parts else ()
