"""Identifies a file from its header: what it holds, and where in ComfyUI that belongs.

A load calls `identify` once for each file, and the answer travels with the file.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ..container import GGUFFile, is_gguf_name
from ..errors import GGUFError, StrPath, brief
from . import FAMILIES, ollama
from .controlnet_names import controlnet_prefix
from .diffusion_names import diffusion_prefixes
from .node_names import CLIP_LOADER, CONTROLNET_LOADER, LORA_LOADER, TITLES, UNET_LOADER, VAE_LOADER
from .original_names import INFORMAL_TAGS, LTX_PROJECTION, OriginalEncoder, find_encoder
from .schema import Family, Projector
from .vae_names import vae_prefix


class FileKind(Enum):
    ENCODER = "text encoder"
    DIFFUSION = "diffusion model"
    PROJECTOR = "vision projector (mmproj)"
    LORA = "LoRA"
    VAE = "VAE"
    VACE = "VACE module"
    CONTROLNET = "ControlNet"
    IMATRIX = "file of importance (imatrix)"
    VOCABULARY = "vocabulary without weights"
    UNKNOWN = "model of an unknown kind"


@dataclass(frozen=True)
class IdentifiedFile:
    """A file's header, and what it was found to be.

    family: that of a text encoder with llama.cpp's tensor names.
    original: the kind of a text encoder that kept its original names.
    projector: the tower in an mmproj file, if it is one that lazygguf knows.
    """

    file: GGUFFile
    kind: FileKind
    family: Family | None
    original: OriginalEncoder | None
    projector: Projector | None


class Destination(NamedTuple):
    """The node that loads a file, and the folder that the node lists."""

    node: str
    folder: str


_ENCODERS = Destination(CLIP_LOADER, "models/text_encoders")
_DIFFUSION_MODELS = Destination(UNET_LOADER, "models/diffusion_models")

DESTINATIONS = {
    FileKind.ENCODER: _ENCODERS,
    FileKind.PROJECTOR: _ENCODERS,
    FileKind.DIFFUSION: _DIFFUSION_MODELS,
    FileKind.VAE: Destination(VAE_LOADER, "models/vae"),
    FileKind.CONTROLNET: Destination(CONTROLNET_LOADER, "models/controlnet"),
    FileKind.LORA: Destination(LORA_LOADER, "models/loras"),
}

ADVICE = {
    **{
        kind: f"Put it in {folder} and load it with {TITLES[node]}."
        for kind, (node, folder) in DESTINATIONS.items()
    },
    FileKind.PROJECTOR: f"Put it in {_ENCODERS.folder}, and choose its encoder instead.",
    FileKind.VACE: (
        "Download a whole Wan VACE model, or add this part to a Wan model with KJNodes' "
        f"GGUFLoaderKJ, as its extra_model_name from {_DIFFUSION_MODELS.folder}."
    ),
    FileKind.IMATRIX: "It has no weights. Give it to `lazygguf quantize` as --imatrix.",
    FileKind.VOCABULARY: "Download the whole model.",
    FileKind.UNKNOWN: "Check that it is the right file, and that ComfyUI is new enough for it.",
}

# The loaders of these kinds take only GGUF files. ComfyUI's own take the others.
_STOCK_LOADERS = {
    FileKind.VAE: "Load VAE",
    FileKind.CONTROLNET: "Load ControlNet Model",
    FileKind.LORA: "Load LoRA",
}

# These serve only messages and reports. ComfyUI decides which diffusion models load.
_TELLING_NAMES = {
    FileKind.ENCODER: re.compile(f"^{re.escape(LTX_PROJECTION)}"),
    FileKind.LORA: re.compile(
        r"\.(lora_(a|b|A|B|up|down)|lokr_w1(_a)?|hada_w1_a)\b|[._]lora\.up\."
    ),
    FileKind.DIFFUSION: re.compile(
        r"^(model\.diffusion_model\.|net\.blocks\.|(model\.)?("
        r"(double|single|joint|input|transformer|down)_(blocks|layers)|(noise|context)_refiner|"
        r"double_stream_blocks|(x|t)_embedder|img_in|time_embed(ding)?|patch_embedding|"
        r"txtfusion)\.)"
    ),
    FileKind.VAE: re.compile(
        r"^(vae\.|first_stage_model\.)?(decoder\.(conv_in|conv1)|post_quant_conv)\."
    ),
}
_CONTROLNET_PART = re.compile(
    r"(^|\.)(controlnet_\w*blocks?|input_hint_block|zero_convs|control_layers)\."
)
_VACE_PART = re.compile(r"((model\.)?diffusion_model\.)?vace_")


def identify(file: GGUFFile) -> IdentifiedFile:
    file = ollama.as_llama_cpp(file)
    families = families_of_file(file)
    family = families[0] if len(families) == 1 else None
    kind = _kind(file, family)
    family = None if kind == FileKind.LORA else family  # An adapter has its encoder's names.
    original = None if family else find_encoder(file.tensors)
    projector = _find_projector(file) if kind == FileKind.PROJECTOR else None
    return IdentifiedFile(file, kind, family, original, projector)


def kind_by_names(names: Collection[str]) -> FileKind:
    """Tell a file's kind from its tensor names alone, which serves safetensors files too."""
    if names and all(map(_VACE_PART.match, names)):
        return FileKind.VACE
    matching = (kind for kind, told in _TELLING_NAMES.items() if any(map(told.search, names)))
    kind = next(matching, None)
    if kind in (FileKind.DIFFUSION, None):
        controls = any(map(_CONTROLNET_PART.search, names)) or controlnet_prefix(names) is not None
        vae = vae_prefix(names)
        # A whole checkpoint has its VAE under a prefix, and Stable Cascade's has `down_blocks`.
        is_vae = vae == "" or (vae is not None and kind is None)
        if (controls or is_vae) and not diffusion_prefixes(names):
            return FileKind.CONTROLNET if controls else FileKind.VAE
    if kind:
        return kind
    return FileKind.ENCODER if find_encoder(names) else FileKind.UNKNOWN


def projector_type(file: GGUFFile) -> str:
    return file.get("clip.projector_type", "") or file.get("clip.vision.projector_type", "")


def _kind(file: GGUFFile, family: Family | None) -> FileKind:
    if not file.tensors:
        return FileKind.VOCABULARY if "tokenizer.ggml.tokens" in file.metadata else FileKind.UNKNOWN
    if projector_type(file) or file.get("general.type", "") in ("mmproj", "clip-vision"):
        return FileKind.PROJECTOR
    if file.get("general.type", "") == "adapter":
        return FileKind.LORA
    if file.get("general.type", "") == "imatrix":
        return FileKind.IMATRIX
    kind = kind_by_names(file.tensors)
    if kind == FileKind.UNKNOWN and (family or "token_embd.weight" in file.tensors):
        return FileKind.ENCODER
    return kind


def families_of_file(file: GGUFFile) -> list[Family]:
    """Return the families that a file matches, which is one at most if the records are right."""
    llama_cpp_prefixes = ("blk.", "enc.blk.", "token_embd.")
    if file.tensors and not any(name.startswith(llama_cpp_prefixes) for name in file.tensors):
        return []
    architecture = file.architecture
    # The converter changes none of T5's values, so its names are enough.
    if architecture in INFORMAL_TAGS and "enc.output_norm.weight" in file.tensors:
        architecture = "t5encoder"
    return [each for each in FAMILIES if architecture in each.architectures and each.matches(file)]


def _find_projector(file: GGUFFile) -> Projector | None:
    for family in FAMILIES:
        for projector in family.projectors:
            if projector.projector_type == projector_type(file) and projector.matches(file):
                return projector
    return None


def misplaced(path: StrPath, found: FileKind, wanted: FileKind) -> GGUFError:
    remedy = ADVICE[found]
    if found in _STOCK_LOADERS and not is_gguf_name(path):
        remedy = f"Put it in {DESTINATIONS[found].folder} and load it with {_STOCK_LOADERS[found]}."
    return GGUFError(path, f"this is a {found.value}, not a {wanted.value}", remedy)


def require_text_encoder(identified: IdentifiedFile) -> None:
    """Refuse a file that is something else, or an encoder of a family that lazygguf lacks."""
    file, kind = identified.file, identified.kind
    if kind not in (FileKind.ENCODER, FileKind.UNKNOWN):
        raise misplaced(file.path, kind, FileKind.ENCODER)
    if identified.family or identified.original:
        return
    # ComfyUI may know these tensor names although lazygguf does not.
    if kind == FileKind.UNKNOWN and file.tensors and file.architecture in INFORMAL_TAGS:
        return
    known = ", ".join(dict.fromkeys(name for f in FAMILIES for name in f.architectures))
    found = f"the architecture '{brief(file.architecture)}' is of an unknown family"
    raise GGUFError(file.path, found, f"lazygguf reads text encoders of the architectures {known}.")
