"""Saves a MODEL or a CLIP as GGUF, with its LoRAs and merges baked in.

No model is loaded or changed for that. Each weight is merged in float32 when its turn comes.
"""

from __future__ import annotations

import itertools
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from safetensors import safe_open
from torch import Tensor

from ..container import is_gguf_name, read_gguf
from ..encode.prompts import prompts_in
from ..errors import GGUFError, brief, some
from ..families.report_text import size_text
from ..quant.tensor import is_quantized, with_params
from ..quantize import from_comfyui, running, text_encoder
from ..quantize.diffusion import diffusion_model
from ..quantize.model import Model, Weight, type_name_of
from ..quantize.sources import open_encoder_to_rewrite
from ..quantize.write import Options, quantize
from .lora import resizes

logger = logging.getLogger("lazygguf")

TITLE = "Save as GGUF"

# What ComfyUI's fp8 layers keep beside a weight. `convert_weight` has applied it.
_SCALES = (".weight_scale", ".weight_scale_2", ".input_scale", ".scale_weight", ".scale_input")

# For the GPU's work on one weight, and for calibration's batch and Hessian.
_WORKING_BYTES, _CALIBRATION_BYTES = 1 << 30, 5 << 30
_STEPS = 1000


def _weight(patcher: ModelPatcher, key: str) -> Weight:
    """As in `ModelPatcher.get_key_patches`: whatever is loaded now, the backup is unmerged."""
    weight, _, convert = comfy.model_patcher.get_key_weight(patcher.model, key)
    if key in patcher.backup:
        weight = patcher.backup[key].weight
    elif key in patcher.hook_backup:
        weight = patcher.hook_backup[key][0]
    weight = with_params(weight, patches=None) if is_quantized(weight) else weight.detach()
    patches = patcher.patches.get(key, [])
    if not patches and (is_quantized(weight) or type(weight) is Tensor):
        return Weight.of(weight)

    def merged() -> Tensor:
        dense = weight.to("cpu", torch.float32, copy=not is_quantized(weight))
        dense = convert(dense, inplace=True) if convert else dense
        dense = dense.dequantize() if type(dense) is not Tensor else dense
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
    """That of the file which the model was loaded from."""
    _, (path, *_), *_ = getattr(patcher, "cached_patcher_init", None) or (None, [""])
    if isinstance(path, str) and is_gguf_name(path):
        return read_gguf(path).metadata
    if isinstance(path, str) and path.lower().endswith((".safetensors", ".sft")):
        with safe_open(path, "np") as file:
            return file.metadata() or {}
    # Older releases do not note the file. LTX's sizes are not all in its weights.
    config = patcher.model.model_config.unet_config
    if "ltx" not in config.get("image_model", ""):
        return {}
    plain = {k: v for k, v in config.items() if isinstance(v, str | int | float | list | tuple)}
    return {"config": json.dumps({"transformer": plain})}


def _diffusion_model(patcher: ModelPatcher) -> Model:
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
    return diffusion_model("MODEL", weights, _source_metadata(patcher))


def _from_its_gguf(name: str, root: Any, weights: dict[str, Weight]) -> Model:
    """The file has the metadata, and what ComfyUI's model lacks, such as the output head."""
    model = open_encoder_to_rewrite(*root.lazygguf_source)
    in_graph = text_encoder.with_comfyui_names(weights)
    in_file = text_encoder.with_comfyui_names({key: key for key in model.weights})
    changed = {key: in_graph[common] for common, key in in_file.items() if common in in_graph}
    notes = (*model.notes, *text_encoder.notes_on_tower(in_graph.keys() - in_file.keys()))
    return text_encoder.with_a_row_for_each_token(
        replace(model, path=name, weights=model.weights | changed, notes=notes)
    )


def _from_comfyuis_model(name: str, root: Any, weights: dict[str, Weight]) -> Model:
    shapes = {key: weight.shape for key, weight in weights.items()}
    # ComfyUI renames the keys of its other encoders as it loads them, and could not read them back.
    keeps_its_names = ("text_model.", "encoder.block.", "tekken_model")
    if not from_comfyui.model_type_of(shapes) and not any(
        k.startswith(keeps_its_names) for k in shapes
    ):
        raise GGUFError(
            name,
            "this encoder can be saved only if it was loaded from a GGUF file",
            "Make one from its file with `lazygguf quantize --type BF16`, and load that.",
        )
    config = getattr(getattr(root, "model", None), "config", None)
    fields = {key: getattr(config, key) for key in dir(config)} if config else None
    origin = text_encoder.Origin(config=fields, comfyui=Path(comfy.sd.__file__).parents[1])
    return text_encoder.from_original(name, weights, origin)


def _encoders(clip: comfy.sd.CLIP) -> Iterator[tuple[str, Model]]:
    """Each is a file of its own, as with CLIPSave."""
    patcher, saved = clip.patcher, []
    tokenizers = {key: Weight.of(data) for key, data in clip.tokenizer.state_dict().items()}
    for path, module in patcher.model.named_modules():
        if hasattr(module, "encode_token_weights") and "transformer" in module._modules:
            root, inner = module.transformer, f"{path}.transformer".lstrip(".")
            label, weights = path.rpartition(".")[2] or "clip", _weights_under(patcher, inner)
            saved.append(inner + ".")
            if hasattr(root, "lazygguf_source"):
                yield label, _from_its_gguf(label, root, weights)
            else:
                is_clip = any(key.startswith("text_model.") for key in weights)
                yield (
                    label,
                    _from_comfyuis_model(label, root, weights if is_clip else weights | tokenizers),
                )
    if not saved:
        raise GGUFError("CLIP", "it has no encoder that lazygguf can save", "Use CLIPSave.")
    if lost := [key for key in patcher.patches if not key.startswith(tuple(saved))]:
        logger.warning("lazygguf: the patches of %s are in none of the files.", some(lost))


def _next_path(prefix: str, *labels: str) -> str:
    """As the stock save nodes number their files. It is inside the output folder."""
    name = "_".join([prefix, *labels])
    try:
        output = folder_paths.get_output_directory()
        folder, stem, counter, *_ = folder_paths.get_save_image_path(name, output)
    except Exception as error:  # ComfyUI raises no narrower class for a path that leads outside.
        found = f"nothing can be saved under this name ({brief(error, 80)})"
        raise GGUFError(brief(prefix), found, "Give a name inside the output folder.") from error
    return os.path.join(folder, f"{stem}_{counter:05}_.gguf")


def save(
    model: ModelPatcher | None, clip: comfy.sd.CLIP | None, mix: str, prefix: str, text: str | None
) -> str:
    """Returns a line for each file. `text` has the prompts to calibrate with, unless it is None."""
    prompts = [] if text is None else prompts_in(text) or running.built_in_prompts("calibration")
    if model is None and clip is None:
        raise GGUFError(TITLE, "there is nothing to save", "Connect a MODEL or a CLIP.")
    parts: list[tuple[tuple[str, ...], Model]] = []
    if model is not None:
        parts.append(((mix,), _diffusion_model(model)))
        _warn_of_what_is_no_weight(model)
    if clip is not None:
        parts += [((label, mix), encoder) for label, encoder in _encoders(clip)]
        _warn_of_what_is_no_weight(clip.patcher)
    device = comfy.model_management.get_torch_device()
    if device.type != "cpu":
        comfy.model_management.free_memory(
            _CALIBRATION_BYTES if prompts else _WORKING_BYTES, device
        )
    bar, lines = comfy.utils.ProgressBar(_STEPS), []
    total, done = sum(part.size for _, part in parts), 0

    def progress(share: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if (step := int(_STEPS * (done + share * part.size) / total)) > bar.current:
            bar.update_absolute(step)

    for labels, part in parts:
        path = _next_path(prefix, *labels)
        used = prompts if running.can_run(part) else []
        quantize(part, path, Options(mix, prompts=used, device=device), progress)
        done += part.size
        name = os.path.relpath(path, folder_paths.get_output_directory())
        how = "" if not prompts else ", calibrated" if used else ", which cannot be calibrated"
        lines.append(f"{name}, {size_text(os.path.getsize(path))}{how}")
    return "\n".join(lines)
