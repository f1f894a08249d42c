"""What a pack gets that looks for ComfyUI-GGUF.

Our `nodes`, `ops` and `dequant` serve as they are. But our `loader.gguf_sd_loader` keeps a prefix
that ComfyUI-GGUF's strips, so under that pack's name this module is the `loader`.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

import folder_paths
from comfy.model_patcher import ModelPatcher

from ...container import read_gguf
from ...errors import StrPath, naming_lack_of_memory
from ...loader import IMG_ARCH_LIST, extra_of, gguf_clip_loader
from ...quant.mapped import writable
from ...quant.tensor import StateDict
from ...weights.diffusion import read_diffusion_weights
from ...weights.ltx_config import missing_metadata
from ...weights.read import map_tensors
from .. import host
from ..loading.comfy_quants import require_formats
from ..patching.patcher import as_packed_patcher

__all__ = ["IMG_ARCH_LIST", "GGUFModelPatcher", "gguf_clip_loader", "gguf_sd_loader"]

NAME = "ComfyUI-GGUF"


def gguf_sd_loader(
    path: StrPath, handle_prefix: str | None = "model.diffusion_model.", is_text_model: bool = False
) -> tuple[StateDict, dict[str, Any]]:
    """Return a diffusion model's state dict and its metadata, as ComfyUI-GGUF's function does.

    This is not `lazygguf.loader.gguf_sd_loader`, which gives any file's tensors as they are stored.
    This one prepares a model to run, as our own nodes do: it strips `model.diffusion_model.` by
    default, applies scales, packs F16 and BF16 matrices, and refuses a damaged file.

    In ComfyUI-GGUF, `is_text_model` chooses the architectures to accept. Here, all are accepted.
    """
    file = read_gguf(path)
    with naming_lack_of_memory(path):
        weights = read_diffusion_weights(file, map_tensors(file), handle_prefix or "")
        require_formats(file.path, weights)
        extra = extra_of(file)
        extra["metadata"] |= missing_metadata(file, weights)
        return writable(weights), extra


class GGUFModelPatcher:
    """Stands in for ComfyUI-GGUF's patcher class, of which other packs call only `clone`.

    KJNodes and Lora-Manager call `GGUFModelPatcher.clone(patcher)` on a model of their own.
    """

    @staticmethod
    def clone(patcher: ModelPatcher, *args: object, **options: object) -> ModelPatcher:
        """Return a clone of `patcher` that can patch packed weights.

        It is a legacy patcher, as ComfyUI-GGUF's is, unless ComfyUI can load this model again. For
        hooks and torch.compile, ComfyUI swaps a dynamic patcher for a legacy one by doing that.
        """
        may_change = host.is_dynamic(patcher) and host.LEGACY_PATCHER.is_expected and not args
        if may_change and (not host.DYNAMIC_VRAM.works() or patcher.cached_patcher_init is None):
            host.LEGACY_PATCHER.require()
            same_model = patcher.get_clone_model_override()
            options |= {"disable_dynamic": True, "model_override": same_model}
        return as_packed_patcher(patcher.clone(*args, **options))


def answer_to_its_name(package: ModuleType) -> None:
    """Enter the package in `sys.modules` under the names by which packs look for ComfyUI-GGUF."""
    this_module = sys.modules[__name__]
    if package.__name__.lower().endswith(NAME.lower()):  # Our folder has that name.
        sys.modules[f"{package.__name__}.loader"] = vars(package)["loader"] = this_module
    alias = ModuleType(NAME)
    vars(alias).update(vars(package), loader=this_module)
    # KJNodes takes any name that ends like this. Lora-Manager wants the one that ComfyUI would
    # give to a folder beside its own.
    sys.modules.setdefault(f"lazygguf/{NAME}", alias)
    for root in folder_paths.get_folder_paths("custom_nodes"):
        sys.modules.setdefault(os.path.join(os.path.abspath(root), NAME).replace(".", "_x_"), alias)
