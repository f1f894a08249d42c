"""Opens a Hugging Face folder, a safetensors file or a GGUF file as a `Model`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ..container import GGUFMetadata, is_gguf_name, part_paths, read_gguf
from ..errors import GGUFError, StrPath
from ..families import original_names
from ..families.detect import (
    FileKind,
    IdentifiedFile,
    identify,
    kind_by_names,
    require_text_encoder,
)
from ..families.mmproj import choose_mmproj
from ..hf.config import SUPPORTED_FAMILIES
from ..storage.inputs import InputFiles
from ..weights.diffusion import read_diffusion_weights, read_vae_weights, strip_prefix
from ..weights.ltx_config import missing_metadata
from ..weights.read import check_plain_tensors, map_tensors
from ..weights.text_encoder import read_text_encoder, read_tower
from . import text_encoder
from .config_sources import ConfigSources
from .diffusion import architecture_of, checkpoints, diffusion_model
from .diffusion.companions import COMPANIONS, companion_model, companion_prefix, require_loadable
from .diffusion.detection import Detector, require_detected
from .diffusion.diffusers_names import from_diffusers
from .metadata import description, notes_on_metadata, of_llama_cpp_file
from .model import Model, Weight
from .safetensors_files import Checkpoint, read_checkpoint, with_scales
from .shards import read_json
from .source_card import described_by_its_card

_MODELS_ONLY = "Choose a text encoder, a diffusion model, a VAE or a ControlNet."
_NO_MODELS = (FileKind.LORA, FileKind.VOCABULARY, FileKind.IMATRIX)


def _require_model(path: StrPath, kind: FileKind, names: Collection[str], to_compare: bool) -> None:
    """Refuse what the loaders do not load. An unknown kind may be a model newer than lazygguf."""
    if kind in _NO_MODELS:
        raise GGUFError(path, f"this is a {kind.value}", _MODELS_ONLY)
    if kind in COMPANIONS and not to_compare:
        require_loadable(str(path), kind, names)


def _as_comfyui_has_it(
    model: Model, folder: Path | None, to_compare: bool, detector: Detector | None
) -> Model:
    """Convert a diffusion model from diffusers' format, and refuse one that would not load."""
    config = read_json(folder / "config.json") if folder else {}
    try:
        weights = from_diffusers(model.path, model.weights, config)
    except GGUFError:
        if to_compare or (detector and detector(model)):
            return model
        raise
    model = replace(model, weights=weights, metadata=model.metadata | architecture_of(weights))
    is_vace = kind_by_names(weights) == FileKind.VACE  # KJNodes adds such a module to a Wan model.
    if not to_compare and not is_vace:
        require_detected(model, config, detector)
    return model


def _encoder_in(
    path: Path, checkpoint: Checkpoint, prefix: str, sources: ConfigSources, to_compare: bool
) -> Model:
    # Hugging Face's multimodal models have their language model under a prefix of its own.
    prefix = "" if "language_model" in prefix else prefix
    tensors = {name.removeprefix(prefix): tensor for name, tensor in checkpoint.tensors.items()}
    weights = with_scales(GGUFMetadata(str(path), checkpoint.metadata), tensors, prefix)
    try:
        model = text_encoder.from_original(str(path), weights, sources)
    except GGUFError:
        if sources.like or not to_compare:
            raise
        model = text_encoder.with_original_names(str(path), weights)
    return model.described_as(checkpoint.metadata)


def _open_safetensors(
    path: Path, sources: ConfigSources, to_compare: bool, detector: Detector | None
) -> Model:
    checkpoint = read_checkpoint(path)
    tensors, metadata, files, folder = checkpoint
    sources = replace(sources, folder=folder)
    if not tensors:
        raise GGUFError(path, "it holds no tensors", _MODELS_ONLY)
    prefix = checkpoints.model_prefix(path, tensors)
    part = tensors if prefix is None else checkpoints.model_part(tensors, prefix)
    kind = kind_by_names(part)
    _require_model(path, kind, part, to_compare)
    encoder = original_names.find_encoder(tensors)
    file = GGUFMetadata(str(path), metadata)
    if kind in COMPANIONS:
        prefix = companion_prefix(kind, part) or ""
        weights = with_scales(file, strip_prefix(part, prefix), prefix)
        model = companion_model(file, kind, part, weights)
    elif prefix is None and kind == FileKind.ENCODER and encoder:
        model = _encoder_in(path, checkpoint, encoder.prefix, sources, to_compare)
    else:
        prefix = prefix or ""
        part = checkpoints.model_part(tensors, prefix)
        weights = with_scales(file, part, prefix)
        model = diffusion_model(str(path), weights, metadata)
        model = model.with_notes(*checkpoints.notes_on_the_rest(tensors, prefix))
        model = _as_comfyui_has_it(model, folder, to_compare, detector)
    model = model.also_from(files | sources.files())
    return model if to_compare else described_by_its_card(model, path, folder)


def identify_watched(path: StrPath) -> tuple[IdentifiedFile, InputFiles]:
    """Read a GGUF file's header, and record the state that its parts had before that."""
    files = InputFiles.watching(part_paths(str(path)))
    return identify(read_gguf(path)), files


def read_diffusion_model(identified: IdentifiedFile) -> Model:
    file, stored = identified.file, map_tensors(identified.file)
    prefix = checkpoints.model_prefix(file.path, stored) or ""
    tensors = read_diffusion_weights(file, checkpoints.model_part(stored, prefix), prefix)
    weights = with_scales(GGUFMetadata(file.path, {}), tensors)
    metadata = file.metadata | missing_metadata(file, tensors)
    model = diffusion_model(file.path, weights, metadata)
    return model.with_notes(*checkpoints.notes_on_the_rest(stored, prefix))


def read_companion(identified: IdentifiedFile) -> Model:
    file, kind = identified.file, identified.kind
    read = read_vae_weights if kind == FileKind.VAE else read_diffusion_weights
    tensors = read(file, map_tensors(file), companion_prefix(kind, file.tensors) or "")
    weights = with_scales(GGUFMetadata(file.path, {}), tensors)
    return companion_model(file, kind, file.tensors, weights)


def read_whole_encoder(identified: IdentifiedFile, mmproj: str | None) -> Model:
    """Open an encoder as ComfyUI's own files have it: its names, its tower and its tokenizer."""
    require_text_encoder(identified)
    chosen = choose_mmproj(identified, mmproj)
    chosen = chosen if chosen and chosen.projector.in_comfyui else None
    files = InputFiles.watching(part_paths(chosen.file.path) if chosen else ())
    tensors = read_text_encoder(identified, read_tower(chosen, pack=True), pack=True)
    path = identified.file.path
    model = text_encoder.with_original_names(path, with_scales(GGUFMetadata(path, {}), tensors))
    return replace(
        model, metadata=model.metadata | description(identified.file.metadata), files=files
    )


def open_encoder_to_rewrite(path: str, mmproj: str | None) -> Model:
    """Open an encoder of any family so that its weights can be replaced by ComfyUI's keys."""
    identified, files = identify_watched(path)
    if identified.family and identified.family in SUPPORTED_FAMILIES:
        return text_encoder.from_gguf(identified.file, identified.family).also_from(files)
    return read_whole_encoder(identified, mmproj).also_from(files)


def _as_stored(identified: IdentifiedFile) -> Model:
    """Open a file with llama.cpp's names and transforms kept, which serves any architecture."""
    file, tensors = identified.file, map_tensors(identified.file)
    check_plain_tensors(tensors)
    weights = {name: Weight.of(tensor) for name, tensor in tensors.items()}
    metadata = of_llama_cpp_file(file.metadata)
    notes = notes_on_metadata(file.metadata, metadata)
    return Model(file.path, identified.kind, metadata, weights, notes=notes)


def _open_gguf(path: Path, to_compare: bool, detector: Detector | None) -> Model:
    identified, files = identify_watched(path)
    file, kind, family = identified.file, identified.kind, identified.family
    _require_model(path, kind, file.tensors, to_compare)
    if family and (family in SUPPORTED_FAMILIES or to_compare):
        model = text_encoder.from_gguf(file, family)
    elif kind == FileKind.PROJECTOR or "token_embd.weight" in file.tensors:
        model = _as_stored(identified)
    elif kind in COMPANIONS:
        model = read_companion(identified)
    elif kind == FileKind.ENCODER:
        model = read_whole_encoder(identified, None)
    else:
        model = _as_comfyui_has_it(read_diffusion_model(identified), None, to_compare, detector)
    return model.also_from(files)


def open_model(
    path: StrPath,
    sources: ConfigSources | None = None,
    to_compare: bool = False,
    detector: Detector | None = None,
) -> Model:
    """Open a folder or a file as a `Model`, without reading a weight.

    With `to_compare`, weights without a config will do, and so will names that no loader knows.

    >>> open_model("t5-base").family.name
    'T5 v1.0'
    """
    sources = sources or ConfigSources()
    if is_gguf_name(path) and not Path(path).is_dir():
        return _open_gguf(Path(path), to_compare, detector).also_from(sources.files())
    return _open_safetensors(Path(path), sources, to_compare, detector)
