"""The metadata that a written file may take from its source: the model's own, by an allow list.

Such files are published, and a source may hold its author's workflow, prompts and training folders.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from ..errors import some

# What the model is called, who made it and on what terms, in GGUF's, ModelSpec's and LTX's words.
_DESCRIPTION = re.compile(
    r"general\.(name|basename|finetune|size_label|version|author|organization|description|tags"
    r"|languages|url|repo_url|doi|license(\.name|\.link)?|base_model\.count"
    r"|(source|base_model\.\d+)\.(name|version|author|organization|url|repo_url|doi))"
    r"|modelspec\.(sai_model_spec|title|author|description|license|architecture|implementation"
    r"|prediction_type|predict_key|resolution|timestep_range|encoder_layer|trigger_phrase"
    r"|usage_hint)"
    r"|licen[cs]e|model_version"
)

# What llama.cpp reads, besides the keys that begin with the file's architecture.
_LLAMA_CPP_SETTINGS = re.compile(
    r"general\.(architecture|type|sampling\..+)|(tokenizer|clip|diffusion|xielu)\..+"
)

# The models in the JSON of `config`. ComfyUI builds LTX, Wan and others from these.
_CONFIG_SECTIONS = ("transformer", "scheduler", "vae", "audio_vae", "vocoder")

# These describe the source's own bytes, so no one misses them.
_OF_THE_SOURCE = re.compile(
    r"format$|_quantization_metadata$|.*hash|split\.|quantize\.|comfy\.gguf\."
    r"|general\.(architecture|type|alignment|file_type|quant|uuid)"
)


def description(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that name the model, its author and its licence."""
    return {key: value for key, value in source.items() if _DESCRIPTION.fullmatch(key)}


def _models_config(text: object) -> str | None:
    """Return a `config` with only the models' sections and plain numbers, or None for nothing.

    A trainer may store its own config under this key, and diffusers adds the model's local path.
    """
    try:
        config = json.loads(text) if isinstance(text, str) else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(config, dict):
        return None
    kept: dict[str, Any] = {
        name: {key: value for key, value in section.items() if not key.endswith("name_or_path")}
        for name, section in config.items()
        if name in _CONFIG_SECTIONS and isinstance(section, dict)
    }
    kept |= {name: value for name, value in config.items() if isinstance(value, int | float)}
    if kept == config:
        return str(text)
    return json.dumps(kept) if kept else None


def of_diffusion_model(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return a diffusion model's description, and the settings that ComfyUI reads."""
    settings = {"config": _models_config(source.get("config")), "is_512": source.get("is_512")}
    return description(source) | {key: text for key, text in settings.items() if text is not None}


def of_llama_cpp_file(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return a llama.cpp file's description, its settings and its tokenizer."""
    own = f"{source.get('general.architecture')}."
    return {
        key: value
        for key, value in source.items()
        if key.startswith(own) or _LLAMA_CPP_SETTINGS.fullmatch(key) or _DESCRIPTION.fullmatch(key)
    }


def notes_on_metadata(source: Mapping[str, Any], kept: Mapping[str, Any]) -> tuple[str, ...]:
    """Name the keys that are left out, in case one is a setting that lazygguf does not know."""
    keys = sorted(key for key in source if key not in kept and not _OF_THE_SOURCE.match(key))
    note = f"only the model's own metadata is written, without {some(keys, 6)}."
    return (note,) if keys else ()
