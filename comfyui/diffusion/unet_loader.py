"""Has ComfyUI detect and build a diffusion model, as `comfy.sd.load_diffusion_model` does."""

from __future__ import annotations

from typing import Any

import comfy.model_detection
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from ...container import GGUFFile, read_gguf
from ...dequant import DtypeOption
from ...errors import GGUFError, naming_lack_of_memory
from ...families.detect import FileKind, IdentifiedFile, identify, misplaced
from ...quant.int8.layers import set_matmul
from ...quant.matmuls import EXACT
from ...quant.tensor import StateDict
from ...weights.diffusion import BESIDE_THE_MODEL, read_diffusion_weights
from ...weights.ltx_config import missing_metadata
from ...weights.read import map_tensors, text_metadata
from .. import host
from ..layers import GGMLOps
from ..loading.comfy_quants import require_formats
from ..loading.load_hooks import ShapeMismatch, load_of, record_loads
from ..loading.patcher_choice import dynamic_option
from ..loading.reporting import LoadProgress, could_not_build, log_load, wrap_errors
from ..loading.unexpected_keys import check_unexpected_keys
from ..patching.memory import as_loaded_by_comfyui
from ..patching.patcher import as_packed_patcher
from . import wrong_encoder
from .diffusers_names import from_diffusers
from .missing_keys import check_missing_keys

_UPDATE_OR_CONVERT = "Update ComfyUI if the model is new, or else use another conversion of it."
_CERTAINLY_OTHER = (
    FileKind.PROJECTOR,
    FileKind.LORA,
    FileKind.CONTROLNET,
    FileKind.VACE,
    FileKind.VOCABULARY,
    FileKind.IMATRIX,
)


def _read_state_dict(file: GGUFFile, metadata: dict[str, str]) -> tuple[StateDict, list[str]]:
    """Return the model's weights, and the names of the file's tensors that are not among them."""
    stored = map_tensors(file)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(stored)
    outside = [name for name in stored if not name.startswith(prefix)]
    unused = outside if len(outside) < len(stored) else []
    weights = read_diffusion_weights(file, stored, prefix)
    require_formats(file.path, weights)
    may_be_diffusers = any(".to_q." in key for key in weights)
    if may_be_diffusers and comfy.model_detection.detect_unet_config(weights, "", metadata) is None:
        weights, unconverted = from_diffusers(weights)
        unused += unconverted
    return weights, unused


def _compute_dtype(patcher: ModelPatcher) -> torch.dtype:
    if patcher.load_device.type == "cpu":
        return torch.float32
    return patcher.model.manual_cast_dtype or patcher.model.get_dtype()


def _build(
    identified: IdentifiedFile, options: dict[str, Any], disable_dynamic: bool
) -> tuple[ModelPatcher, list[str]]:
    """Build and check the model, and return its patcher and the whole modules that the file lacks.

    `options` is ComfyUI's `model_options`.
    """
    host.require_loader(host.DIFFUSION_MODELS)
    progress, file, kind = LoadProgress(3), identified.file, identified.kind
    path = file.path
    if identified.family or kind in _CERTAINLY_OTHER:
        raise misplaced(path, kind, FileKind.DIFFUSION)
    metadata = text_metadata(file.metadata)
    progress.step()

    def explain(error: Exception) -> GGUFError:
        # These kinds are guessed from tensor names, so ComfyUI gets to try the file first.
        if kind in (FileKind.ENCODER, FileKind.VAE) and not isinstance(error, ShapeMismatch):
            return misplaced(path, kind, FileKind.DIFFUSION)
        return could_not_build(path, "diffusion model", _UPDATE_OR_CONVERT, error)

    with wrap_errors(path, explain), record_loads() as loads:
        weights, unused = _read_state_dict(file, metadata)
        metadata |= missing_metadata(file, weights)
        state_dict = as_loaded_by_comfyui(weights, path)
        options["custom_operations"].Linear.full_precision_mm = False
        progress.step()
        patcher = comfy.sd.load_diffusion_model_state_dict(
            state_dict, model_options=options, metadata=metadata, **dynamic_option(disable_dynamic)
        )
        if patcher is None:
            raise LookupError("it recognises no model by these tensors")
    model = patcher.model.diffusion_model
    load = load_of(model, loads, host.DIFFUSION_MODELS)
    # ComfyUI has taken the keys that it used out of the state dict.
    unexpected = [*state_dict, *load.unexpected]
    unexpected = [key for key in unexpected if not BESIDE_THE_MODEL.match(key)]
    check_unexpected_keys(path, [*unused, *unexpected])
    if absent := check_missing_keys(path, model, type(patcher.model).__name__, set(load.missing)):
        patcher.size = 0  # This makes it measure the model again.
    progress.step()
    with naming_lack_of_memory(path):
        return as_packed_patcher(patcher), absent


def load_unet(
    path: str,
    dequant_dtype: DtypeOption = None,
    patch_dtype: DtypeOption = None,
    matmul: str = EXACT,
    disable_dynamic: bool = False,
) -> ModelPatcher:
    identified = identify(read_gguf(path))
    options = {"custom_operations": GGMLOps(dequant_dtype, patch_dtype)}
    patcher, _ = _build(identified, options, disable_dynamic)
    # This only says which kernels to check ahead, and to name in the log.
    dtype = host.REPORTS.attempt(_compute_dtype, patcher) or torch.float32
    set_matmul(patcher.model, host.usable_matmul(matmul), patcher.load_device, dtype)
    patcher.cached_patcher_init = (load_unet, (path, dequant_dtype, patch_dtype, matmul))
    host.WRONG_ENCODER_ADVICE.attempt(wrong_encoder.explain_wrong_encoder, patcher, path)
    log_load(identified.file, type(patcher.model).__name__, patcher.load_device, dtype)
    return patcher


def try_unet(identified: IdentifiedFile) -> tuple[ModelPatcher, list[str]]:
    """Build the model for a report, and return its patcher and the modules that the file lacks.

    The model stays off the GPU, even under --highvram.
    """
    options = {"custom_operations": GGMLOps(), "offload_device": torch.device("cpu")}
    return _build(identified, options, disable_dynamic=False)
