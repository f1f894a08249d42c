"""Finds a ControlNet among tensor names, as `comfy.controlnet` would, without ComfyUI."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from ..container import GGUFMetadata
from ..errors import GGUFError, StrPath
from .diffusion_names import first_prefix_with

# How some of each kind's names begin, by which ComfyUI 0.33 knows it.
_NAMES = {
    "Control-LoRA": ("lora_controlnet",),
    "Flux by XLabs": ("controlnet_blocks.0.weight", "double_blocks.0."),
    "Flux or Qwen-Image by InstantX": ("controlnet_blocks.0.weight", "controlnet_x_embedder."),
    "HunyuanDiT": ("after_proj_list.18.bias",),
    "MistoLine": ("controlnet_blocks.0.linear.weight",),
    "Qwen-Image Fun": ("control_blocks.0.after_proj.weight", "control_img_in.weight"),
    "SD3": ("controlnet_blocks.0.weight", "pos_embed_input.proj.weight"),
    "Stable Cascade": ("backbone.0.0.weight", "projections.0."),
    "Stable Cascade, large": ("backbone.10.blocks.0.weight", "projections.0."),
    "T2I-Adapter": ("conv_in.weight", "body.0.block2.weight"),
    "T2I-Adapter in diffusers' format": ("adapter.body.0.resnets.0.block1.weight",),
    "T2I-Adapter, light": ("body.0.in_conv.weight",),
    "UNet": ("zero_convs.0.0.weight",),
    "UNet in diffusers' format": ("controlnet_cond_embedding.conv_in.weight",),
}

POOLING_KEY = "controlnet.global_average_pooling"


def controlnet_prefix(names: Collection[str]) -> str | None:
    """Return the prefix of the ControlNet that ComfyUI would detect, if there is one."""
    return first_prefix_with(names, ("control_model.", ""), _NAMES.values())


def pools_globally(file: GGUFMetadata) -> bool:
    """Tell whether this is SD1.5's Shuffle ControlNet, whose outputs are averaged over the image.

    Its weights are like any other's, so ComfyUI goes by the file's name. `quantize` records it.
    """
    is_named_so = re.search(r"[_-]shuffle(?![a-z])", os.path.basename(file.path), re.IGNORECASE)
    return file.get(POOLING_KEY, bool(is_named_so))


def refuse_differences(path: StrPath, names: Collection[str]) -> None:
    if "difference" in names:
        found = "this ControlNet holds only its differences from a diffusion model"
        remedy = "Use a whole ControlNet, or this one's safetensors file in ComfyUI's diff loader."
        raise GGUFError(path, found, remedy)


def undetected_controlnet(path: StrPath) -> GGUFError:
    return GGUFError(
        path,
        "ComfyUI knows no ControlNet by these tensors",
        "If it is a model patch, as Z-Image's and DiffSynth's are, put its safetensors file in "
        "models/model_patches, for ModelPatchLoader. `lazygguf export` makes one of a GGUF file.",
    )
