"""Finds the config and the tokenizer that go with a text encoder's weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import GGUFError, brief
from ..vocab.tokenizer_files import SPIECE_MODEL
from ..vocab.write import USE_LIKE, has_tokenizer, tokenizer_metadata
from . import from_comfyui, hparams
from .hparams import ARCHITECTURES, Config
from .model import Weight
from .safetensors_files import read_json

USE_THE_CONVERTER = (
    "Convert it with llama.cpp's convert_hf_to_gguf.py, which needs no compiler, "
    "and quantize that file."
)


@dataclass(frozen=True)
class ConfigSources:
    """Where to find what the weights do not say. The first of these that has it is used.

    like: a GGUF file or a Hugging Face folder of the same model.
    folder: the weights' own Hugging Face folder.
    config: that of the model that ComfyUI has built from them.
    comfyui: ComfyUI's folder.
    """

    like: Path | None = None
    folder: Path | None = None
    config: Config | None = None
    comfyui: Path | None = None


def _missing(path: str, what: str, sources: ConfigSources) -> GGUFError:
    if sources.comfyui:
        return GGUFError(path, f"neither it nor ComfyUI has its {what}", USE_LIKE)
    return GGUFError(path, f"it has no {what}", f"{USE_LIKE} Or give --comfyui ComfyUI's folder.")


def find_config(path: str, weights: Mapping[str, Weight], sources: ConfigSources) -> Config | None:
    """None for an encoder of which lazygguf writes no llama.cpp files."""
    if folder := sources.like or sources.folder:
        config = hparams.text_config(read_json(folder / "config.json"))
        if config["model_type"] == "clip":
            return None
        if config["model_type"] not in ARCHITECTURES:
            found = f"quantize does not convert the model_type '{brief(config['model_type'])}'"
            raise GGUFError(
                folder, found, USE_THE_CONVERTER, f"it knows {', '.join(ARCHITECTURES)}"
            )
        return config
    shapes = {key: weight.shape for key, weight in weights.items()}
    model_type = from_comfyui.model_type_of(shapes)
    if model_type is None:
        return None
    if model_type in ("t5", "umt5"):  # Their shapes say it all.
        return {"model_type": model_type}
    if sources.config:
        return from_comfyui.as_hugging_face_config(model_type, sources.config)
    if sources.comfyui and (shipped := from_comfyui.config_in(sources.comfyui, model_type, shapes)):
        return shipped
    raise _missing(path, "config", sources)


def find_tokenizer(
    path: str, weights: Mapping[str, Weight], model_type: str, sources: ConfigSources
) -> dict[str, Any]:
    rows, width = (weights.get("shared.weight") or weights["model.embed_tokens.weight"]).shape
    folders = []
    if folder := sources.like or sources.folder:
        # A diffusers pipeline has `tokenizer_2` beside `text_encoder_2`.
        folder = folder.absolute()
        folders += [folder, folder.parent / folder.name.replace("text_encoder", "tokenizer")]
    if SPIECE_MODEL.key in weights and not any(map(has_tokenizer, folders)):
        return tokenizer_metadata(path, rows, weights[SPIECE_MODEL.key].load().numpy().tobytes())
    if shipped := sources.comfyui and from_comfyui.tokenizer_in(sources.comfyui, model_type, width):
        folders.append(shipped)
    if found := next(filter(has_tokenizer, folders), None):
        return tokenizer_metadata(found, rows)
    raise _missing(path, "tokenizer", sources)
