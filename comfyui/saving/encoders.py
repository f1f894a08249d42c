"""A CLIP of the graph as one `quantize.Model` for each of its encoders."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.sd

from ...errors import GGUFError
from ...families.configs import EMBEDDING, OUTPUT_HEAD
from ...families.original_keys import family_of_keys, is_unused
from ...quantize import text_encoder
from ...quantize.blocks.rows import is_finite
from ...quantize.config_sources import ConfigSources
from ...quantize.metadata import description
from ...quantize.model import CPU, Model, Weight
from ...quantize.sources import open_encoder_to_rewrite
from . import unsaved
from .merged import (
    SCALES,
    as_it_was_built,
    patched_keys,
    require_all_saved,
    weight_of,
    weights_under,
)
from .source_files import SourceFiles

# The stock loader leaves these as zeros or stray memory if the file lacks them.
_MAY_BE_EMPTY = ("text_projection.weight", "model.lm_head.weight")

# How the keys begin in those other encoders that ComfyUI does not rename as it loads them.
_CLIP, _BYT5, _MISTRAL = "text_model.", "encoder.block.", "tekken_model"


def _from_its_gguf(name: str, root: Any, weights: dict[str, Weight]) -> Model:
    """Return the encoder's GGUF file as a model, with the graph's weights in place of its own.

    The file has the metadata, and what ComfyUI's model lacks, such as the output head.
    """
    model = open_encoder_to_rewrite(*root.lazygguf_source)
    in_graph = text_encoder.with_comfyui_names(weights)
    in_file = text_encoder.with_comfyui_names({key: key for key in model.weights})
    changed = {key: in_graph[common] for common, key in in_file.items() if common in in_graph}
    notes = (*model.notes, *text_encoder.notes_on_tower(in_graph.keys() - in_file.keys()))
    return text_encoder.with_a_row_for_each_token(
        replace(model, path=name, weights=model.weights | changed, notes=notes)
    )


def _was_never_loaded(weight: Weight, key: str, source: SourceFiles) -> bool:
    """Tell whether ComfyUI built a layer that its file lacked, by that file or by the values."""
    if source.lacks(key.split(".")[-2], weight.shape):
        return True
    has_values = False
    for rows in weight.chunks(CPU):
        if not is_finite(rows):
            return True
        has_values = has_values or bool(rows.any())
    return not has_values


def _with_its_output_head(weights: dict[str, Weight], source: SourceFiles) -> dict[str, Weight]:
    """Add the untied output head that the stock loader has dropped, from the model's file."""
    named = text_encoder.with_comfyui_names(weights)
    if OUTPUT_HEAD in named or (embedding := named.get(EMBEDDING)) is None:
        return weights
    head = source.untied_head(embedding.shape)
    return weights if head is None else weights | {OUTPUT_HEAD: head}


def _from_comfyuis_model(
    name: str, root: Any, weights: dict[str, Weight], source: SourceFiles
) -> Model:
    shapes = {key: weight.shape for key, weight in text_encoder.with_comfyui_names(weights).items()}
    keeps_its_names = any(key.startswith((_CLIP, _BYT5, _MISTRAL)) for key in shapes)
    family = family_of_keys(shapes)
    if not keeps_its_names and not family:
        raise GGUFError(
            name,
            "this encoder can be saved only if it was loaded from a GGUF file",
            "Make one from its file with `lazygguf quantize --type BF16`, and load that.",
        )
    weights = _with_its_output_head(weights, source) if family else weights
    config = getattr(getattr(root, "model", None), "config", None)
    fields = {key: getattr(config, key) for key in dir(config)} if config else None
    config_sources = ConfigSources(config=fields, comfyui=Path(comfy.sd.__file__).parents[1])
    model = text_encoder.from_original(name, weights, config_sources)
    if model.family:
        te_model = comfy.sd.detect_te_model(model.weights)  # It reads only their shapes.
        is_untied = te_model is not None and te_model.name in model.family.untied_te_models
        model = text_encoder.marked_if_headless(model, is_untied)
    return replace(model, metadata=model.metadata | description(source.metadata() or {}))


def _encoder(clip: comfy.sd.CLIP, name: str, path: str, source: SourceFiles) -> Model:
    root, weights = clip.patcher.model.get_submodule(path), weights_under(clip.patcher, path)
    is_clip = any(key.startswith(_CLIP) for key in weights)  # Its file may have OpenCLIP's names.
    if hasattr(root, "lazygguf_source") and not is_clip:
        return _from_its_gguf(name, root, weights)
    for key in weights.keys() & _MAY_BE_EMPTY:
        if _was_never_loaded(weight_of(clip.patcher, f"{path}.{key}", patched=False), key, source):
            del weights[key]
    if not is_clip:
        weights |= {key: Weight.of(data) for key, data in clip.tokenizer.state_dict().items()}
    return _from_comfyuis_model(name, root, weights, source)


def _without_a_place(encoder: Model, keys: list[str]) -> set[str]:
    """Return those of the graph's keys that are computed with, and that the file lacks."""
    saved = text_encoder.with_comfyui_names(encoder.weights)
    return {
        key
        for common, key in text_encoder.with_comfyui_names({key: key for key in keys}).items()
        if common not in saved
        and not (key.endswith(SCALES) or key in _MAY_BE_EMPTY)
        and not (encoder.family and is_unused(encoder.family, common))
    }


def encoders_of(clip: comfy.sd.CLIP) -> list[Model]:
    """Return a model for each encoder of a CLIP, as CLIPSave writes a file for each.

    A model's `path` is ComfyUI's name for the encoder, such as t5xxl.
    """
    patcher, encoders, source = clip.patcher, [], SourceFiles(clip.patcher)
    with as_it_was_built(patcher):
        unsaved.require_only_weights(patcher)
        # No encode reads CLIP's logit scale.
        left = {key for key in patched_keys(patcher) if not key.endswith("logit_scale")}
        for path, module in patcher.model.named_modules():
            if hasattr(module, "encode_token_weights") and "transformer" in module._modules:
                inner = f"{path}.transformer".lstrip(".")
                encoder = _encoder(clip, path.rpartition(".")[2] or "clip", inner, source)
                encoders.append(encoder.also_from(source.inputs))
                own = {key for key in left if key.startswith(f"{inner}.")}
                lost = _without_a_place(encoder, [key.removeprefix(f"{inner}.") for key in own])
                left = (left - own) | {f"{inner}.{key}" for key in lost}
    if not encoders:
        raise GGUFError("CLIP", "it has no encoder that lazygguf can save", "Use CLIPSave.")
    require_all_saved(left)
    return encoders
