"""A MODEL of the graph as a `quantize.Model`, with the markers and metadata that it needs."""

from __future__ import annotations

import json
from typing import Any

import comfy.model_base
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...quantize.diffusion import diffusion_model
from ...quantize.model import Model, Weight
from . import unsaved
from .merged import as_it_was_built, patched_keys, require_all_saved, weights_under
from .source_files import SourceFiles

# The modules that ComfyUI has beside a diffusion model, and where it reads them from in its file.
_BESIDE_THE_MODEL = {
    "seconds_start_embedder": "conditioner.conditioners.seconds_start.",
    "seconds_total_embedder": "conditioner.conditioners.seconds_total.",
    "cc_projection": "cc_projection.",
}


def prefix_in_file(base: comfy.model_base.BaseModel) -> str:
    """Return the prefix by which ComfyUI detects the model, and which it then takes off."""
    return "core." if base.model_config.unet_config.get("image_model") == "pixeldit_t2i" else ""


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
    with as_it_was_built(patcher):
        unsaved.require_only_weights(patcher)
        prefixes = {"diffusion_model": prefix_in_file(patcher.model)}
        prefixes |= {k: v for k, v in _BESIDE_THE_MODEL.items() if k in patcher.model._modules}
        weights = {
            prefix + key: weight
            for module, prefix in prefixes.items()
            for key, weight in weights_under(patcher, module).items()
        }
        saved = ("model_sampling.", *(f"{module}." for module in prefixes))
        require_all_saved({key for key in patched_keys(patcher) if not key.startswith(saved)})
    weights |= {key: Weight.of(each) for key, each in _prediction_markers(patcher.model).items()}
    metadata = source.metadata()
    metadata = _config_of_ltx(patcher) if metadata is None else metadata
    return diffusion_model("MODEL", weights, metadata).also_from(source.inputs)
