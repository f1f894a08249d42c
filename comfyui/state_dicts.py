"""Reads the files in a CLIP loader's slots."""

from __future__ import annotations

import os
from collections.abc import Sequence

import comfy.utils
from torch import Tensor

from ..container import GGUFFile, is_gguf_name, read_gguf
from ..errors import GGUFError, brief, naming_lack_of_memory
from ..families import find_projector
from ..families import mmproj as pairing
from ..families.detect import FileKind, contents_by_names, contents_of, misplaced
from ..loader import AUTO, NONE, Encoder, encoder_family, load_encoder
from ..quant.tensor import pack_halves
from .loading import Progress, explained
from .memory import as_loaded_by_comfyui


class EncoderStateDict(dict[str, Tensor]):
    """One file's state dict, which also knows where it came from."""

    def __init__(
        self, path: str, weights: dict[str, Tensor], encoder: Encoder | None = None
    ) -> None:
        super().__init__(weights)
        self.path, self.encoder = path, encoder
        self.family = encoder.family if encoder else None

    def describe(self) -> str:
        holds = self.family.name if self.family else contents_by_names(self).value
        return f"{os.path.basename(self.path)} ({holds})"


def _safetensors(path: str) -> EncoderStateDict:
    with explained(
        path, lambda error: GGUFError(path, f"ComfyUI cannot read this file ({brief(error)})")
    ):
        weights, metadata = comfy.utils.load_torch_file(path, safe_load=True, return_metadata=True)
    # The host skips this when it is given custom operations, and fp8 scales would then be ignored.
    weights, _ = comfy.utils.convert_old_quants(weights, model_prefix="", metadata=metadata)
    return EncoderStateDict(path, weights)


def _gguf(path: str, file: GGUFFile, projector: GGUFFile | None) -> EncoderStateDict:
    with naming_lack_of_memory(path):
        encoder = load_encoder(file, projector)
        weights = {key: pack_halves(weight) for key, weight in encoder.weights.items()}
        return EncoderStateDict(path, as_loaded_by_comfyui(weights, path), encoder)


def _projector_for(file: GGUFFile, offered: list[GGUFFile], mmproj: str) -> GGUFFile | None:
    """Takes its projector out of `offered`, or else looks in its folder."""
    family = encoder_family(file)
    if family is None or not family.projectors:
        return None
    if offered:
        return offered.pop(0)
    if mmproj != AUTO:
        return None
    fitting = pairing.fitting_projectors(family, file)
    return pairing.choose_projector(
        file, [p for p in fitting if (t := find_projector(p)) and t.hosted]
    )


def read_state_dicts(paths: Sequence[str], mmproj: str = AUTO) -> list[EncoderStateDict]:
    """`mmproj` is auto, none or a path. A projector in a slot joins its encoder."""
    progress = Progress(len(paths))
    files = {path: read_gguf(path) for path in paths if is_gguf_name(path)}
    projectors = {
        path: file for path, file in files.items() if contents_of(file) == FileKind.PROJECTOR
    }
    if mmproj not in (AUTO, NONE):
        projectors = {mmproj: read_gguf(mmproj), **projectors}
        if (found := contents_of(projectors[mmproj])) != FileKind.PROJECTOR:
            raise GGUFError(
                mmproj, f"this is a {found.value}, not a projector", "Set the mmproj input to auto."
            )
    offered, slots = list(projectors.values()), []
    for path in paths:
        if path not in files:
            slots.append(_safetensors(path))
        elif path not in projectors:
            slots.append(_gguf(path, files[path], _projector_for(files[path], offered, mmproj)))
        progress.step()
    if offered and not slots:
        raise misplaced(offered[0].path, FileKind.PROJECTOR, FileKind.ENCODER)
    if offered:
        found_slots = ", ".join(slot.describe() for slot in slots)
        raise GGUFError(
            offered[0].path,
            f"this projector has no GGUF encoder to join among {found_slots}",
            "Leave it out.",
        )
    return slots
