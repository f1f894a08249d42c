"""A MODEL or a CLIP of the graph as `quantize.Model`s, with its LoRAs and merges baked in.

No model is loaded or changed for that. Each weight is merged in float32 when its turn comes.
"""

from __future__ import annotations

import itertools
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.model_base
import comfy.model_patcher
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from comfy_kitchen.tensor.base import QuantizedTensor
from safetensors import safe_open
from torch import Tensor

from ...container import is_gguf_name, read_gguf
from ...errors import GGUFError, brief, some
from ...families.node_names import SAVE_NODE, TITLES
from ...families.original_keys import family_of_keys
from ...quant.tensor import is_quantized, with_params
from ...quantize import text_encoder
from ...quantize.blocks.rows import is_finite
from ...quantize.config_sources import ConfigSources
from ...quantize.diffusion import diffusion_model
from ...quantize.model import CPU, Model, Weight, type_name_of
from ...quantize.safetensors_files import refuse_other_quantization
from ...quantize.sources import open_encoder_to_rewrite
from ..patching.lora import resizes

logger = logging.getLogger("lazygguf")

TITLE = TITLES[SAVE_NODE]

# What ComfyUI's fp8 layers keep beside a weight. `convert_weight` has applied it.
_SCALES = (".weight_scale", ".weight_scale_2", ".input_scale", ".scale_weight", ".scale_input")

# The stock loader leaves these as stray memory if the file lacks them.
_MAY_BE_EMPTY = ("text_projection.weight", "model.lm_head.weight")

# How the keys begin in those other encoders that ComfyUI does not rename as it loads them.
_CLIP, _BYT5, _MISTRAL = "text_model.", "encoder.block.", "tekken_model"


def _weight(patcher: ModelPatcher, key: str) -> Weight:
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
    patches = patcher.patches.get(key, [])
    if not patches and (is_quantized(weight) or type(weight) is Tensor):
        return Weight.of(weight)

    def merged() -> Tensor:
        dense = weight.to("cpu", torch.float32, copy=not is_quantized(weight))
        dense = convert(dense, inplace=True) if convert else dense
        dense = dense.dequantize() if isinstance(dense, QuantizedTensor) else dense
        return comfy.lora.calculate_weight(patches, dense, key)

    shape = merged().shape if resizes(patches, weight.shape) else weight.shape
    return Weight(tuple(shape), type_name_of(weight), merged)


def _weights_under(patcher: ModelPatcher, path: str) -> dict[str, Weight]:
    with patcher.use_ejected():
        root = patcher.model.get_submodule(path)
        named = (
            root.named_parameters(remove_duplicate=False),
            root.named_buffers(remove_duplicate=False),
        )
        own = {key for key, _ in itertools.chain(*named)}
        keys = [key for key in root.state_dict() if key in own and not key.endswith(_SCALES)]
        refuse_other_quantization(TITLE, keys)
        return {key: _weight(patcher, f"{path}.{key}") for key in keys}


def _warn_of_what_is_no_weight(patcher: ModelPatcher) -> None:
    found = {
        "hook LoRAs": patcher.hook_patches,
        "bypass LoRAs": patcher.injections or patcher.weight_wrapper_patches,
        "the settings of nodes such as ModelSampling": patcher.object_patches.keys()
        - {"manual_cast_dtype"},
        "the patches that other nodes apply as it runs": patcher.model_options.get(
            "transformer_options"
        ),
    }
    if unsaved := [what for what, there in found.items() if there]:
        logger.warning("lazygguf: the file has only weights, and not %s.", " or ".join(unsaved))


def _source_metadata(patcher: ModelPatcher) -> dict[str, Any]:
    """Return the metadata of the file that the model was loaded from."""
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    path = str(arguments[0]) if arguments else ""
    if is_gguf_name(path):
        return read_gguf(path).metadata
    if path.lower().endswith((".safetensors", ".sft")):
        with safe_open(path, "np") as file:
            return file.metadata() or {}
    # Older releases do not record the file. LTX's sizes are not all in its weights.
    config = patcher.model.model_config.unet_config
    if "ltx" not in config.get("image_model", ""):
        return {}
    plain = {k: v for k, v in config.items() if isinstance(v, str | int | float | list | tuple)}
    return {"config": json.dumps({"transformer": plain})}


def diffusion_model_of(patcher: ModelPatcher) -> Model:
    weights = _weights_under(patcher, "diffusion_model")
    base = patcher.model
    if isinstance(base, comfy.model_base.SDXL):
        if base.model_type == comfy.model_base.ModelType.V_PREDICTION:
            weights["v_pred"] = Weight.of(torch.empty(0))
            if base.model_config.sampling_settings.get("zsnr"):
                weights["ztsnr"] = Weight.of(torch.empty(0))
        elif base.model_type != comfy.model_base.ModelType.EPS:
            logger.warning(
                "lazygguf: the file will need a ModelSampling node, as it lacks the model's sigmas."
            )
    _warn_of_what_is_no_weight(patcher)
    return diffusion_model("MODEL", weights, _source_metadata(patcher))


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


def _from_comfyuis_model(name: str, root: Any, weights: dict[str, Weight]) -> Model:
    shapes = {key: weight.shape for key, weight in text_encoder.with_comfyui_names(weights).items()}
    keeps_its_names = any(key.startswith((_CLIP, _BYT5, _MISTRAL)) for key in shapes)
    if not keeps_its_names and not family_of_keys(shapes):
        raise GGUFError(
            name,
            "this encoder can be saved only if it was loaded from a GGUF file",
            "Make one from its file with `lazygguf quantize --type BF16`, and load that.",
        )
    weights = {
        key: weight
        for key, weight in weights.items()
        if key not in _MAY_BE_EMPTY or all(map(is_finite, weight.chunks(CPU)))
    }
    config = getattr(getattr(root, "model", None), "config", None)
    fields = {key: getattr(config, key) for key in dir(config)} if config else None
    config_sources = ConfigSources(config=fields, comfyui=Path(comfy.sd.__file__).parents[1])
    return text_encoder.from_original(name, weights, config_sources)


def _encoder(clip: comfy.sd.CLIP, name: str, path: str) -> Model:
    root, weights = clip.patcher.model.get_submodule(path), _weights_under(clip.patcher, path)
    if any(key.startswith(_CLIP) for key in weights):  # Its file may have OpenCLIP's names.
        return _from_comfyuis_model(name, root, weights)
    if hasattr(root, "lazygguf_source"):
        return _from_its_gguf(name, root, weights)
    tokenizers = {key: Weight.of(data) for key, data in clip.tokenizer.state_dict().items()}
    return _from_comfyuis_model(name, root, weights | tokenizers)


def encoders_of(clip: comfy.sd.CLIP) -> list[Model]:
    """Return a model for each encoder of a CLIP, as CLIPSave writes a file for each.

    A model's `path` is ComfyUI's name for the encoder, such as t5xxl.
    """
    encoders, unsaved = [], set(clip.patcher.patches)
    for path, module in clip.patcher.model.named_modules():
        if hasattr(module, "encode_token_weights") and "transformer" in module._modules:
            inner = f"{path}.transformer".lstrip(".")
            encoders.append(_encoder(clip, path.rpartition(".")[2] or "clip", inner))
            patched = {key.removeprefix(inner + "."): key for key in unsaved}
            saved = text_encoder.with_comfyui_names(encoders[-1].weights)
            unsaved = {
                k for n, k in text_encoder.with_comfyui_names(patched).items() if n not in saved
            }
    if not encoders:
        raise GGUFError("CLIP", "it has no encoder that lazygguf can save", "Use CLIPSave.")
    if unsaved:
        logger.warning(
            "lazygguf: the patches of %s are in none of the files.", some(sorted(unsaved))
        )
    _warn_of_what_is_no_weight(clip.patcher)
    return encoders
