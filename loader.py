"""GGUF files as state dicts, under the two names that ComfyUI-GGUF has. Needs no ComfyUI."""

from __future__ import annotations

from typing import Any

import numpy as np

from .container import GGUFFile, read_gguf
from .errors import StrPath, naming_lack_of_memory
from .families.detect import identify, require_text_encoder
from .families.mmproj import AUTO, choose_mmproj
from .quant.mapped import writable
from .quant.tensor import StateDict
from .weights.diffusion import strip_prefix
from .weights.read import check_plain_tensors, map_tensors
from .weights.text_encoder import read_text_encoder, read_tower

# The `general.architecture` values that ComfyUI-GGUF accepts of a diffusion model. Other packs read
# and extend this. lazygguf does not: it lets ComfyUI detect the model from its weights.
IMG_ARCH_LIST = {
    *("sd1", "sdxl", "sd3", "flux", "aura", "hidream", "lumina2", "qwen_image"),
    *("cosmos", "ltxv", "hyvid", "wan"),
}


def gguf_clip_loader(path: StrPath, mmproj: StrPath | None = AUTO) -> StateDict:
    """Read a text encoder under ComfyUI's keys, with its tokenizer where ComfyUI wants one.

    `mmproj` is a projector's path, "auto" to look in the encoder's folder, or None or "none".

    >>> state_dict = gguf_clip_loader("gemma-2-2b-Q4_K_M.gguf")
    >>> state_dict["model.layers.0.mlp.up_proj.weight"].shape
    torch.Size([9216, 2304])
    """
    encoder = identify(read_gguf(path))
    require_text_encoder(encoder)
    chosen = choose_mmproj(encoder, mmproj)
    with naming_lack_of_memory(path):
        return writable(read_text_encoder(encoder, read_tower(chosen)))


def gguf_sd_loader(
    path: StrPath, handle_prefix: str | None = None
) -> tuple[StateDict, dict[str, Any]]:
    """Return any GGUF's tensors as they are named, and `{"metadata": ..., "arch_str": ...}`.

    If some names begin with `handle_prefix`, only those tensors are given, without it.
    Arrays of numbers come as lists. Arrays of strings come as lazy sequences.
    Nothing is undone or scaled, and damage is a warning, so that any file can be looked into.
    A pack that finds us as ComfyUI-GGUF gets another function of this name, from
    `comfyui/compat/as_comfyui_gguf.py`. That one strips a prefix by default and applies scales.

    >>> state_dict, extra = gguf_sd_loader("flux1-dev-Q4_K_S.gguf")
    >>> extra["arch_str"]
    'flux'
    """
    file = read_gguf(path)
    with naming_lack_of_memory(path):
        state_dict = strip_prefix(map_tensors(file, refuses_damage=False), handle_prefix or "")
        check_plain_tensors(state_dict, will_be_copied=False)
        return writable(state_dict), extra_of(file)


def extra_of(file: GGUFFile) -> dict[str, Any]:
    metadata = {key: _arrays_as_lists(value) for key, value in file.metadata.items()}
    return {"metadata": metadata, "arch_str": file.architecture or None}


def _arrays_as_lists(value: object) -> object:
    if isinstance(value, list):
        return [_arrays_as_lists(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
