"""The text-encoder families, as data. Nothing here imports torch."""

from __future__ import annotations

from ..container import GGUFFile
from . import gemma, gemma4, gpt_oss, llama, qwen, t5
from .original import INFORMAL_TAGS
from .schema import Family, Projector, Scheme

__all__ = ["FAMILIES", "Family", "Projector", "Scheme", "find_family", "find_projector"]

# The first match wins, so within an architecture the particular families come first.
FAMILIES: tuple[Family, ...] = tuple(
    family for module in (t5, llama, qwen, gemma, gemma4, gpt_oss) for family in module.FAMILIES
)


def find_family(file: GGUFFile) -> Family | None:
    """None for any file that does not use llama.cpp's tensor names."""
    if file.tensors and not any(
        name.startswith(("blk.", "enc.blk.", "token_embd.")) for name in file.tensors
    ):
        return None
    architecture = file.architecture
    if architecture in INFORMAL_TAGS and "enc.output_norm.weight" in file.tensors:
        architecture = "t5encoder"  # Nothing to undo, so the names are enough.
    return next((f for f in FAMILIES if architecture in f.architectures and f.matches(file)), None)


def projector_type(file: GGUFFile) -> str:
    return file.get("clip.projector_type", "") or file.get("clip.vision.projector_type", "")


def find_projector(file: GGUFFile) -> Projector | None:
    towers = (tower for family in FAMILIES for tower in family.projectors)
    return next(
        (t for t in towers if t.projector_type == projector_type(file) and t.matches(file)), None
    )
