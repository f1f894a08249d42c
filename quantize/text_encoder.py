"""A text encoder's original weights, with the metadata that a llama.cpp file of them has."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from gguf import GGMLQuantizationType as Type

from ..container import GGUFFile, is_gguf_name, read_gguf
from ..container.writer import plan_file
from ..errors import GGUFError, brief, some
from ..families import Family, names, validate
from ..families.configs import EMBEDDING, OUTPUT_HEAD, TIED_KEY, Config
from ..families.detect import FileKind, identify
from ..families.original_keys import TOWER_KEY, family_of_model_type, is_unused
from ..hf.config import SUPPORTED_FAMILIES
from ..vocab.tokenizer_files import TOKENIZER_KEYS
from ..vocab.write import USE_LIKE
from ..weights.text_encoder import ROPE_FREQS, read_with_rope_freqs
from .config_sources import ConfigSources, find_config, find_tokenizer
from .llama_cpp_weights import name_in_file
from .metadata import description, notes_on_metadata, of_llama_cpp_file
from .model import CPU, Model, Weight
from .projector import with_projector
from .rope_freqs import rope_freqs

T = TypeVar("T")
Weights = dict[str, Weight]

# Where multimodal checkpoints and bare models have what ComfyUI's models call otherwise.
_RENAMES = (
    (r"^(model\.language_model|language_model\.model|language_model)\.(?!lm_head)", "model."),
    (r"^(language_model|model)\.lm_head\.", "lm_head."),
    (r"^model\.visual\.", "visual."),
    (r"^(?=layers\.|embed_tokens\.|norm\.)", "model."),
)

_CONFIG_IS_COMFYUIS = (
    "it has no config, so the file gets the context length and RoPE that ComfyUI runs it with. "
    "For the original's, which other programs want, give --like."
)


def with_comfyui_names(weights: dict[str, T]) -> dict[str, T]:
    for pattern, replacement in _RENAMES:
        weights = {re.sub(pattern, replacement, key): weight for key, weight in weights.items()}
    if embedding := weights.pop("encoder.embed_tokens.weight", None):
        weights.setdefault("shared.weight", embedding)
    return weights


def _language_model(path: str, weights: Weights, family: Family) -> Weights:
    """Return the weights that llama.cpp has a name for. Any other must be known to be unused."""
    kept = {
        key: weight
        for key, weight in weights.items()
        if not (is_unused(family, key) or TOWER_KEY.match(key) or key in TOKENIZER_KEYS)
    }
    if unknown := [key for key in kept if names.stored_name(family, key) is None]:
        found = f"the tensors {some(unknown)} have no place in a {family.name} file"
        raise GGUFError(path, found, "Use a file that holds only the text encoder.")
    return kept


def _is_tied(head: Weight, embedding: Weight) -> bool:
    """Tell by a few rows whether an output head is a copy of the embedding, in any precision."""
    if head.shape != embedding.shape:
        return False
    some_rows = torch.arange(0, head.shape[0], max(head.shape[0] // 64, 1))
    ours, theirs = (each.rows(some_rows, CPU) for each in (head, embedding))
    return bool((ours - theirs).norm() < 0.5 * theirs.norm())


def marked_if_headless(model: Model, is_untied: bool) -> Model:
    """Record that a language model lacks a head which its embedding cannot stand in for."""
    if not is_untied or OUTPUT_HEAD in model.weights or EMBEDDING not in model.weights:
        return model
    key = TIED_KEY.format(arch=model.hparams.architecture)
    note = "it has no output head, so the file encodes but cannot generate text."
    return replace(model, metadata=model.metadata | {key: False}).with_notes(note)


def _from_config(path: str, weights: Weights, config: Config, sources: ConfigSources) -> Model:
    all_shapes = {key: weight.shape for key, weight in weights.items()}
    family = family_of_model_type(config["model_type"], all_shapes)
    kept = _language_model(path, weights, family)
    shapes = {key: weight.shape for key, weight in kept.items()}
    try:
        keys, divisors = family.hf_config.to_gguf(config, shapes), rope_freqs(config, shapes)
        tokenizer = find_tokenizer(path, weights, family, config["model_type"], sources)
    except GGUFError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        found = f"its weights and config do not make a {family.name} model: {brief(why)}"
        raise GGUFError(path, found, USE_LIKE) from error
    if divisors is not None:
        kept[ROPE_FREQS] = Weight.of(divisors)
    architecture = family.architectures[0]
    metadata = {"general.architecture": architecture, "general.type": "model"}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()} | tokenizer
    model = Model(path, FileKind.ENCODER, metadata, kept, family)
    return marked_if_headless(model, config.get("tie_word_embeddings") is False)


def without_t5_decoder(file: GGUFFile) -> dict[str, Any]:
    """Return a file's metadata, with a whole T5's changed to that of its encoder.

    llama.cpp would look for the decoder in a file of the architecture `t5`.
    """
    if "enc.output_norm.weight" not in file.tensors:
        return dict(file.metadata)
    keys = {key: value for key, value in file.metadata.items() if ".decoder_" not in key}
    keys = {re.sub(r"^t5\.", "t5encoder.", key): value for key, value in keys.items()}
    return keys | {"general.architecture": "t5encoder"}


def _like_gguf(path: str, weights: Weights, like: Path) -> Model:
    other = identify(read_gguf(like))
    if other.family is None or other.family not in SUPPORTED_FAMILIES:
        known = ", ".join(family.name for family in SUPPORTED_FAMILIES)
        raise GGUFError(
            like, "--like cannot use this file", f"It takes llama.cpp files of {known}."
        )
    kept = _language_model(path, weights, other.family)
    theirs = from_gguf(other.file, other.family)
    if rope := theirs.weights.get(ROPE_FREQS):
        kept[ROPE_FREQS] = Weight.of(rope.load().clone())  # The other file may change later.
    # The name, the licence and the source are the other model's.
    described = description(theirs.metadata)
    metadata = {
        key: value
        for key, value in theirs.metadata.items()
        if key not in described and not key.startswith("general.sampling.")
    }
    model = with_a_row_for_each_token(Model(path, FileKind.ENCODER, metadata, kept, other.family))
    shapes = [{(key, w.shape) for key, w in each.weights.items()} for each in (model, theirs)]
    if head := theirs.weights.get(OUTPUT_HEAD):
        model = marked_if_headless(model, not _is_tied(head, theirs.weights[EMBEDDING]))
    # Either may lack the output head.
    if unlike := sorted({key for key, _ in shapes[0] ^ shapes[1]} - {OUTPUT_HEAD}):
        found = f"it is not the model of {like.name}: they differ in {some(unlike)}"
        raise GGUFError(path, found, USE_LIKE)
    return model


def with_a_row_for_each_token(model: Model) -> Model:
    """Cut off the embedding's rows that have no token, as the converter does for some families."""
    if model.family is None or not model.family.trims_embedding:
        return model
    key, tokens = names.embedding_key(model.family), model.metadata.get("tokenizer.ggml.tokens", ())
    embedding = model.weights.get(key)
    if embedding and 0 < len(tokens) < embedding.shape[0]:
        return replace(model, weights=model.weights | {key: embedding.first_rows(len(tokens))})
    return model


def from_gguf(file: GGUFFile, family: Family) -> Model:
    weights = {key: Weight.of(w) for key, w in read_with_rope_freqs(family, file).items()}
    stored = without_t5_decoder(file)
    model = Model(file.path, FileKind.ENCODER, of_llama_cpp_file(stored), weights, family)
    tower = [f"visual.{name}" for name in file.tensors if names.TOWER.match(name)]
    notes = (*notes_on_tower(tower), *notes_on_metadata(stored, model.metadata))
    return with_a_row_for_each_token(model.with_notes(*notes))


def _checked(model: Model) -> Model:
    """Refuse a model that lacks weights, and give it the family that a loader will find."""
    assert model.family
    tensors = {name_in_file(model.family, k): (w.shape, Type.F32) for k, w in model.weights.items()}
    identified = identify(plan_file(model.path, model.metadata, tensors))
    assert identified.family
    try:
        validate.check_tensors(identified.family, identified.file)
    except GGUFError as error:
        raise GGUFError(model.path, error.found, "Use a complete copy of the model.") from error
    return replace(model, family=identified.family)


def with_original_names(path: str, weights: Weights) -> Model:
    metadata = {"general.architecture": "comfyui"}
    note = "this encoder keeps ComfyUI's tensor names, so llama.cpp will not load it."
    return Model(path, FileKind.ENCODER, metadata, weights, notes=(note,))


def from_original(path: str, weights: Weights, sources: ConfigSources) -> Model:
    """Make the model to write from weights with ComfyUI's or Hugging Face's names."""
    renamed = with_comfyui_names(weights)
    if sources.like and is_gguf_name(sources.like):
        model = _like_gguf(path, renamed, sources.like)
    elif config := find_config(path, renamed, sources):
        model = _checked(_from_config(path, renamed, config, sources))
        if EMBEDDING in renamed and not (sources.like or sources.folder or sources.config):
            model = model.with_notes(_CONFIG_IS_COMFYUIS)
        if sources.folder:
            model = with_projector(model, renamed, sources.like or sources.folder, config)
    else:
        return with_original_names(path, weights)
    return model if model.projector else model.with_notes(*notes_on_tower(renamed))


def notes_on_tower(left_out: Iterable[str]) -> tuple[str, ...]:
    note = "the vision tower is left out. For images, put the model's mmproj file beside this one."
    return (note,) if any(map(TOWER_KEY.match, left_out)) else ()
