"""What a file holds, judged from its header, and where in ComfyUI that belongs."""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import Enum

from ..container import GGUFFile
from ..errors import GGUFError, StrPath
from . import find_family, projector_type
from .original import LTX_PROJECTION, find_encoder


class FileKind(Enum):
    ENCODER = "text encoder"
    DIFFUSION = "diffusion model"
    PROJECTOR = "vision projector (mmproj)"
    LORA = "LoRA"
    VAE = "VAE"
    VOCABULARY = "vocabulary without weights"
    UNKNOWN = "model of an unknown kind"


# The node that loads each, and its folder.
PLACES = {
    FileKind.ENCODER: ("CLIPLoaderGGUF", "models/text_encoders"),
    FileKind.PROJECTOR: ("CLIPLoaderGGUF", "models/text_encoders"),
    FileKind.DIFFUSION: ("UnetLoaderGGUF", "models/diffusion_models"),
}

_ADVICE = {
    FileKind.ENCODER: "Put it in models/text_encoders and load it with CLIPLoaderGGUF.",
    FileKind.DIFFUSION: "Put it in models/diffusion_models and load it with UnetLoaderGGUF.",
    FileKind.PROJECTOR: "Put it in models/text_encoders, and choose its encoder instead.",
    FileKind.LORA: "A LoRA goes in models/loras as a safetensors file, for the Load LoRA node.",
    FileKind.VAE: "A VAE goes in models/vae as a safetensors file, for the Load VAE node.",
    FileKind.VOCABULARY: "Download the whole model.",
    FileKind.UNKNOWN: "Check that it is the right file, and that ComfyUI is new enough for it.",
}

# These only word messages and reports. ComfyUI decides which diffusion models load.
_SIGNS = {
    FileKind.ENCODER: re.compile(f"^{re.escape(LTX_PROJECTION)}"),
    FileKind.LORA: re.compile(r"\.(lora_(a|b|A|B|up|down)|lokr_w1|hada_w1_a)\b"),
    FileKind.DIFFUSION: re.compile(
        r"^(model\.diffusion_model\.|net\.blocks\.|(model\.)?((double|single|joint|input|transformer|down)_"
        r"(blocks|layers)|(noise|context)_refiner|double_stream_blocks|(x|t)_embedder|img_in|"
        r"time_embed(ding)?|patch_embedding)\.)"
    ),
    FileKind.VAE: re.compile(
        r"^(vae\.|first_stage_model\.)?(decoder\.(conv_in|conv1)|post_quant_conv)\."
    ),
}


def contents_by_names(names: Collection[str]) -> FileKind:
    for contents, sign in _SIGNS.items():
        if any(map(sign.search, names)):
            return contents
    return FileKind.ENCODER if find_encoder(names) else FileKind.UNKNOWN


def contents_of(file: GGUFFile) -> FileKind:
    if not file.tensors:
        return FileKind.VOCABULARY if "tokenizer.ggml.tokens" in file.metadata else FileKind.UNKNOWN
    if projector_type(file) or file.get("general.type", "") in ("mmproj", "clip-vision"):
        return FileKind.PROJECTOR
    if file.get("general.type", "") == "adapter":
        return FileKind.LORA
    found = contents_by_names(file.tensors)
    if found == FileKind.UNKNOWN and (find_family(file) or "token_embd.weight" in file.tensors):
        return FileKind.ENCODER
    return found


def misplaced(path: StrPath, found: FileKind, wanted: FileKind) -> GGUFError:
    return GGUFError(path, f"this is a {found.value}, not a {wanted.value}", _ADVICE[found])
