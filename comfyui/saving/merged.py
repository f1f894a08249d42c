"""A MODEL or a CLIP of the graph as `quantize.Model`s, with its LoRAs and merges baked in.

No model is loaded or changed for that. Each weight is merged in float32 when its turn comes.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.model_base
import comfy.model_patcher
import comfy.sd
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy_kitchen.tensor.base import QuantizedTensor
from torch import Tensor

from ...errors import GGUFError, brief, some
from ...families.configs import EMBEDDING, OUTPUT_HEAD
from ...families.node_names import SAVE_NODE, TITLES
from ...families.original_keys import family_of_keys, is_unused
from ...quant.tensor import is_quantized, with_params
from ...quantize import text_encoder
from ...quantize.blocks.rows import is_finite
from ...quantize.config_sources import ConfigSources
from ...quantize.diffusion import diffusion_model
from ...quantize.metadata import description
from ...quantize.model import CPU, Model, Weight, type_name_of
from ...quantize.safetensors_files import refuse_other_quantization
from ...quantize.sources import open_encoder_to_rewrite
from ..patching.lora import resizes
from . import bypass, unsaved
from .source_files import SourceFiles

TITLE = TITLES[SAVE_NODE]

# What ComfyUI's fp8 layers keep beside a weight. `convert_weight` has applied it.
_SCALES = (".weight_scale", ".weight_scale_2", ".input_scale", ".scale_weight", ".scale_input")

# The stock loader leaves these as zeros or stray memory if the file lacks them.
_MAY_BE_EMPTY = ("text_projection.weight", "model.lm_head.weight")

# How the keys begin in those other encoders that ComfyUI does not rename as it loads them.
_CLIP, _BYT5, _MISTRAL = "text_model.", "encoder.block.", "tekken_model"


def _weight(patcher: ModelPatcher, key: str, patched: bool = True) -> Weight:
    """Return one weight of the model, which loads with its patches merged in.

    As in `ModelPatcher.get_key_patches`: whatever is loaded, the backup is unmerged.
    """
    weight, _, convert = comfy.model_patcher.get_key_weight(patcher.model, key)
    if key in patcher.backup:
        weight = patcher.backup[key].weight
    elif key in patcher.hook_backup:
        weight = patcher.hook_backup[key][0]
    weight = with_params(weight, patches=None) if is_quantized(weight) else weight.detach()
    if type(weight) is not Tensor and not isinstance(weight, QuantizedTensor):
        found = f"the weight {brief(key)} is in another pack's format"
        raise GGUFError(TITLE, found, "Load the model with ComfyUI's or lazygguf's loader.")
    patches = patcher.patches.get(key, []) if patched else []
    if not patches and (is_quantized(weight) or type(weight) is Tensor):
        return Weight.of(weight)

    def merged() -> Tensor:
        dense = weight.to("cpu", torch.float32, copy=not is_quantized(weight))
        dense = convert(dense, inplace=True) if convert else dense
        dense = dense.dequantize() if isinstance(dense, QuantizedTensor) else dense
        return comfy.lora.calculate_weight(patches, dense, key)

    shape = merged().shape if resizes(patches, weight.shape) else weight.shape
    return Weight(tuple(shape), type_name_of(weight), merged)


def _with_bypass(weight: Weight, bias: Weight | None, hooks: list[Any], key: str) -> Weight:
    def merged() -> Tensor:
        return bypass.merge_bypass(hooks, key, weight.values(), bias.values() if bias else None)

    return Weight(weight.shape, weight.type_name, merged)


@contextlib.contextmanager
def _as_it_was_built(patcher: ModelPatcher) -> Iterator[None]:
    """Take out of the model, for the block, what the clone that ran last has put into it."""
    with patcher.use_ejected(), contextlib.ExitStack() as stack:
        for path, original in reversed(patcher.object_patches_backup.items()):
            patched = comfy.utils.set_attr(patcher.model, path, original)
            stack.callback(comfy.utils.set_attr, patcher.model, path, patched)
        yield


def _weights_under(patcher: ModelPatcher, path: str) -> dict[str, Weight]:
    root = patcher.model.get_submodule(path)
    named = (
        root.named_parameters(remove_duplicate=False),
        root.named_buffers(remove_duplicate=False),
    )
    own = {key for key, _ in itertools.chain(*named)}
    keys = [key for key in root.state_dict() if key in own and not key.endswith(_SCALES)]
    refuse_other_quantization(TITLE, keys)
    weights = {key: _weight(patcher, f"{path}.{key}") for key in keys}
    hooks = bypass.hooks_on(patcher)
    for name, layer in root.named_modules():
        if layer in hooks:
            key, bias = f"{name}.weight", weights.get(f"{name}.bias")
            weights[key] = _with_bypass(weights[key], bias, hooks[layer], f"{path}.{key}")
    return weights


def _patched_keys(patcher: ModelPatcher) -> set[str]:
    hooks = bypass.hooks_on(patcher)
    bypassed = (f"{name}.weight" for name, layer in patcher.model.named_modules() if layer in hooks)
    return {*patcher.patches, *bypassed}


def _require_all_saved(keys: set[str]) -> None:
    if keys:
        raise unsaved.refuse_patches(f"the patches of {some(sorted(keys))}")


def _config_of_ltx(patcher: ModelPatcher) -> dict[str, Any]:
    """Return LTX's `config`, for a model whose file is unknown. Its weights lack some sizes."""
    config = patcher.model.model_config.unet_config
    if "ltx" not in config.get("image_model", ""):
        return {}
    plain = {k: v for k, v in config.items() if isinstance(v, str | int | float | list | tuple)}
    return {"config": json.dumps({"transformer": plain})}


def _prediction_markers(base: comfy.model_base.BaseModel) -> dict[str, Tensor]:
    """Return the tensors from which `supported_models.SDXL.model_type` read the model's type."""
    if not isinstance(base, comfy.model_base.SDXL):
        return {}
    kinds, settings = comfy.model_base.ModelType, base.model_config.sampling_settings
    if base.model_type == kinds.V_PREDICTION:
        names = ("v_pred", "ztsnr") if settings.get("zsnr") else ("v_pred",)
        return dict.fromkeys(names, torch.empty(0))
    if base.model_type == kinds.EDM:
        latents = base.model_config.latent_format
        return {"edm_mean": latents.latents_mean, "edm_std": latents.latents_std}
    if base.model_type == kinds.V_PREDICTION_EDM:
        limits = [name for name in ("sigma_max", "sigma_min") if name in settings]
        return {f"edm_vpred.{name}": torch.tensor([settings[name]]) for name in limits}
    return {}


def diffusion_model_of(patcher: ModelPatcher) -> Model:
    source = SourceFiles(patcher)
    with _as_it_was_built(patcher):
        unsaved.require_only_weights(patcher)
        weights = _weights_under(patcher, "diffusion_model")
        saved = ("diffusion_model.", "model_sampling.")
        _require_all_saved({key for key in _patched_keys(patcher) if not key.startswith(saved)})
    weights |= {key: Weight.of(each) for key, each in _prediction_markers(patcher.model).items()}
    metadata = source.metadata()
    metadata = _config_of_ltx(patcher) if metadata is None else metadata
    return diffusion_model("MODEL", weights, metadata).also_from(source.inputs)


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
    head = source.output_head(embedding.shape)
    if head is None or text_encoder.is_tied(head, embedding):
        return weights
    return weights | {OUTPUT_HEAD: head}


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
    root, weights = clip.patcher.model.get_submodule(path), _weights_under(clip.patcher, path)
    is_clip = any(key.startswith(_CLIP) for key in weights)  # Its file may have OpenCLIP's names.
    if hasattr(root, "lazygguf_source") and not is_clip:
        return _from_its_gguf(name, root, weights)
    for key in weights.keys() & _MAY_BE_EMPTY:
        if _was_never_loaded(_weight(clip.patcher, f"{path}.{key}", patched=False), key, source):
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
        and not (key.endswith(_SCALES) or key in _MAY_BE_EMPTY)
        and not (encoder.family and is_unused(encoder.family, common))
    }


def encoders_of(clip: comfy.sd.CLIP) -> list[Model]:
    """Return a model for each encoder of a CLIP, as CLIPSave writes a file for each.

    A model's `path` is ComfyUI's name for the encoder, such as t5xxl.
    """
    patcher, encoders, source = clip.patcher, [], SourceFiles(clip.patcher)
    with _as_it_was_built(patcher):
        unsaved.require_only_weights(patcher)
        # No encode reads CLIP's logit scale.
        left = {key for key in _patched_keys(patcher) if not key.endswith("logit_scale")}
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
    _require_all_saved(left)
    return encoders
