"""Has ComfyUI detect and build a VAE, as its own Load VAE does.

ComfyUI builds a VAE with its own layers, so the weights are dequantized, one at a time.
"""

from __future__ import annotations

import functools
import logging
import os
import re

import comfy.sd
from comfy.model_patcher import ModelPatcher

from ...container import read_gguf
from ...errors import naming_lack_of_memory, printable
from ...families.detect import FileKind, IdentifiedFile, identify, misplaced
from ...families.vae_names import vae_prefix
from ...weights.diffusion import read_vae_weights
from ...weights.read import check_packed_tensors, map_tensors, text_metadata
from .. import host
from ..loading.comfy_quants import require_formats
from ..loading.load_hooks import load_of, record_loads
from ..loading.reporting import could_not_build, wrap_errors
from ..loading.unexpected_keys import check_unexpected_keys, names_outside
from ..patching.memory import as_loaded_by_comfyui, prepare_weight_memory
from ..patching.patcher import dequantize_for_stock_layers
from .missing_keys import check_missing_keys

logger = logging.getLogger("lazygguf")

_REMEDY = "Update ComfyUI if the VAE is new, or else use its safetensors file in Load VAE."
# What only training reads, and the statistics of LTX's that ComfyUI does not use.
_SAFE_TO_IGNORE = re.compile(
    r"(loss|model_ema)\.|.*num_batches_tracked$|.*per_channel_statistics\.(channel|mean-of-stds)"
)


def build_vae(identified: IdentifiedFile) -> tuple[comfy.sd.VAE, list[str]]:
    """Build and check the VAE, and return it with the whole modules that the file lacks."""
    host.VAES.require()
    file, kind, path = identified.file, identified.kind, identified.file.path
    prefix = vae_prefix(file.tensors)
    if prefix is None and kind not in (FileKind.VAE, FileKind.UNKNOWN):
        raise misplaced(path, kind, FileKind.VAE)

    explain = functools.partial(could_not_build, path, "VAE", _REMEDY)
    with wrap_errors(path, explain), record_loads() as loads:
        weights = read_vae_weights(file, map_tensors(file), prefix or "")
        require_formats(path, weights)
        check_packed_tensors(weights.values())
        vae = comfy.sd.VAE(
            sd=as_loaded_by_comfyui(weights, path), metadata=text_metadata(file.metadata)
        )
        if vae.first_stage_model is None:
            raise LookupError("it recognises no VAE by these tensors")
    model = vae.first_stage_model
    load = load_of(model, loads, host.VAES)
    unused = [*load.unexpected, *names_outside(identified, prefix or "")]
    check_unexpected_keys(path, unused, _SAFE_TO_IGNORE)
    missing = {key for key in load.missing if not _SAFE_TO_IGNORE.match(key)}
    absent = check_missing_keys(path, model, "VAE", missing)
    with naming_lack_of_memory(path):
        dequantize_for_stock_layers(vae.patcher)
        prepare_weight_memory(vae.patcher)
    vae.size, vae.patcher.size = None, 0  # This makes them measure the model again.
    return vae, absent


def load_vae(path: str) -> comfy.sd.VAE:
    vae, _ = build_vae(identify(read_gguf(path)))
    vae.patcher.cached_patcher_init = (load_vae_patcher, (path,))
    name, title = os.path.basename(path), type(vae.first_stage_model).__name__
    logger.info(printable(f"lazygguf: {name}: {title}, dequantized to {vae.vae_dtype}"))
    return vae


def load_vae_patcher(path: str, disable_dynamic: bool = False) -> ModelPatcher:
    """Load the file again and return the patcher, for ComfyUI to make a deep clone.

    This mirrors `comfy.sd.load_vae_patcher`, which has no use for `disable_dynamic` either.
    """
    return load_vae(path).patcher
