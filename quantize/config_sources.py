"""Finds the config and the tokenizer that go with a text encoder's weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..container import part_paths
from ..errors import GGUFError, brief
from ..families import Family
from ..families.configs import Config, DecoderMapping, text_config
from ..families.names import embedding_key
from ..families.original_keys import MODEL_TYPES, family_of_keys
from ..storage.inputs import InputFiles
from ..vocab.tokenizer_files import SPIECE_MODEL
from ..vocab.write import USE_LIKE, has_tokenizer, tokenizer_metadata
from . import from_comfyui
from .model import Weight
from .shards import read_json

USE_THE_CONVERTER = (
    "Convert it with llama.cpp's convert_hf_to_gguf.py, which needs no compiler, "
    "and quantize that file."
)

# Of a folder's files that are no weights, and may be read.
_ENDINGS = (".json", ".model", ".txt", ".py")


@dataclass(frozen=True)
class ConfigSources:
    """Where to find what the weights do not say. The first of these that has it is used.

    like: a GGUF file or a Hugging Face folder of the same model.
    folder: the weights' own Hugging Face folder.
    config: the fields of the config of the model that ComfyUI has built from them.
    comfyui: ComfyUI's folder.
    """

    like: Path | None = None
    folder: Path | None = None
    config: Config | None = None
    comfyui: Path | None = None

    def folders(self) -> list[Path]:
        """Return the Hugging Face folders that may have the config and the tokenizer."""
        if (folder := self.like or self.folder) is None:
            return []
        # A diffusers pipeline has `tokenizer_2` beside `text_encoder_2`.
        folder = folder.absolute()
        return [folder, folder.parent / folder.name.replace("text_encoder", "tokenizer")]

    def files(self) -> InputFiles:
        """Return the files that a config or a tokenizer may be read from."""
        folders = [
            *self.folders(),
            *(from_comfyui.folders_in(self.comfyui) if self.comfyui else ()),
        ]
        paths = [path for folder in folders if folder.is_dir() for path in folder.iterdir()]
        like = part_paths(str(self.like)) if self.like else []
        return InputFiles.named([*like, *(path for path in paths if path.suffix in _ENDINGS)])


def _missing(path: str, what: str, sources: ConfigSources) -> GGUFError:
    if sources.comfyui:
        return GGUFError(path, f"neither it nor ComfyUI has its {what}", USE_LIKE)
    return GGUFError(path, f"it has no {what}", f"{USE_LIKE} Or give --comfyui ComfyUI's folder.")


def find_config(path: str, weights: Mapping[str, Weight], sources: ConfigSources) -> Config | None:
    """Return the Hugging Face config, or None for an encoder that is to keep its names."""
    if folder := sources.like or sources.folder:
        config = text_config(read_json(folder / "config.json"))
        if config["model_type"] == "clip":
            return None
        if config["model_type"] not in MODEL_TYPES:
            found = f"quantize does not convert the model_type '{brief(config['model_type'])}'"
            raise GGUFError(folder, found, USE_THE_CONVERTER, f"it knows {', '.join(MODEL_TYPES)}")
        return config
    shapes = {key: weight.shape for key, weight in weights.items()}
    if (family := family_of_keys(shapes)) is None:
        return None
    config, mapping = {"model_type": family.hf_model_types[0]}, family.hf_config
    if not isinstance(mapping, DecoderMapping):  # T5's shapes say it all.
        return config
    fields = sources.config
    if not fields and sources.comfyui:
        fields = from_comfyui.config_fields_in(sources.comfyui, mapping, shapes)
    if not fields:
        raise _missing(path, "config", sources)
    return config | mapping.from_comfyui(fields)


def find_tokenizer(
    path: str,
    weights: Mapping[str, Weight],
    family: Family,
    model_type: str,
    sources: ConfigSources,
) -> dict[str, Any]:
    """Return the `tokenizer.*` keys, from the first source that has a tokenizer."""
    rows, _ = weights[embedding_key(family)].shape
    folders = sources.folders()
    if SPIECE_MODEL.key in weights and not any(map(has_tokenizer, folders)):
        return tokenizer_metadata(path, rows, weights[SPIECE_MODEL.key].load().numpy().tobytes())
    if shipped := sources.comfyui and from_comfyui.tokenizer_in(
        sources.comfyui, family, model_type
    ):
        folders.append(shipped)
    if found := next(filter(has_tokenizer, folders), None):
        return tokenizer_metadata(found, rows)
    raise _missing(path, "tokenizer", sources)
