"""Applies a LoRA's GGUF file to a model and a text encoder, as ComfyUI's Load LoRA does.

ComfyUI only logs a tensor that has no place, so those are found here first.
"""

from __future__ import annotations

import logging
import re
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.sd
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...container import GGUFFile, read_gguf
from ...errors import GGUFError, brief, printable, some
from ...families.detect import FileKind, IdentifiedFile, identify, misplaced
from ...families.node_names import CLIP_LOADER, TITLES
from ...quant.tensor import StateDict
from ...weights import lora as lora_files
from ...weights.lora_shapes import Shape, fitted_to
from .. import host
from ..feature import error_summary
from ..loading.reporting import wrap_errors

logger = logging.getLogger("lazygguf")

_FOR_AN_ENCODER = re.compile(r"lora_(prior_)?te\d?_|text_encoder")
_CONNECT_ITS_MODEL = "Connect the model or the text encoder that it was trained for."

# From a layer's name in a LoRA to a weight's key, or to that key and a part of the weight.
KeyMap = dict[str, Any]


class _WatchedLora(dict[str, Tensor]):
    """A LoRA's state dict that records which of its tensors are read."""

    def __init__(self, tensors: StateDict) -> None:
        super().__init__(tensors)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Tensor:
        tensor = super().__getitem__(key)
        self.read.add(key)
        return tensor

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def read_lora(identified: IdentifiedFile) -> StateDict:
    """Return the checked tensors of a file that is a LoRA, or may be one."""
    file, kind = identified.file, identified.kind
    holds_differences = any(name.endswith((".diff", ".diff_b")) for name in file.tensors)
    if kind not in (FileKind.LORA, FileKind.UNKNOWN) and not holds_differences:
        raise misplaced(file.path, kind, FileKind.LORA)
    return lora_files.read_lora_tensors(file)


def _targets(
    model: ModelPatcher | None, clip: comfy.sd.CLIP | None
) -> tuple[KeyMap, dict[str, Shape]]:
    """Return ComfyUI's key map without the weights that the models lack, and each layer's shape."""
    key_map: KeyMap = {}
    weights: StateDict = {}
    if model is not None:
        key_map = comfy.lora.model_lora_keys_unet(model.model, key_map)
        weights |= model.model.state_dict()
    if clip is not None:
        key_map = comfy.lora.model_lora_keys_clip(clip.cond_stage_model, key_map)
        weights |= clip.cond_stage_model.state_dict()
    shapes = {}
    for layer, target in key_map.items():
        key, part, *_ = (target, None) if isinstance(target, str) else target
        if key in weights:
            shape = list(weights[key].shape)
            if part is not None:  # Such as the K of a fused QKV.
                axis, _, length = part
                shape[axis] = length
            shapes[layer] = tuple(shape)
    return {layer: key_map[layer] for layer in shapes}, shapes


def _for_its_encoder(file: GGUFFile, tensors: StateDict, clip: comfy.sd.CLIP | None) -> StateDict:
    """Return llama.cpp's adapter as a LoRA of the encoder that has its architecture."""
    wanted = file.architecture.removesuffix("encoder")
    for path, module in clip.cond_stage_model.named_modules() if clip else ():
        if source := vars(module).get("lazygguf_source"):
            base = identify(read_gguf(source[0]))
            if base.family and base.file.architecture.removesuffix("encoder") == wanted:
                prefix = f"text_encoders.{path}."
                return lora_files.undo_lora_conversion(
                    file, tensors, base.family, base.file, prefix
                )
    raise GGUFError(
        file.path,
        f"this is llama.cpp's LoRA for a text encoder of the architecture '{brief(wanted)}'",
        f"Load such an encoder from a llama.cpp file with {TITLES[CLIP_LOADER]}, as this clip.",
    )


def _with_known_names(file: GGUFFile, tensors: StateDict, key_map: KeyMap) -> StateDict:
    def layer_name(layer: str) -> str:
        spellings = (prefix + layer for prefix in ("", "diffusion_model.", "text_encoders."))
        return next((name for name in spellings if name in key_map), layer)

    return comfy.lora_convert.convert_lora(lora_files.with_comfyui_names(file, tensors, layer_name))


def load_lora(
    path: str,
    model: ModelPatcher | None,
    clip: comfy.sd.CLIP | None,
    strength_model: float,
    strength_clip: float,
) -> tuple[ModelPatcher | None, comfy.sd.CLIP | None]:
    if model is None and clip is None:
        raise GGUFError(path, "the node has neither a model nor a clip", _CONNECT_ITS_MODEL)
    if strength_model == 0 and strength_clip == 0:
        return model, clip
    host.LORA_FILES.require()
    identified = identify(read_gguf(path))
    file, tensors = identified.file, read_lora(identified)

    def explain(error: Exception) -> GGUFError:
        found = "ComfyUI could not read it as a LoRA"
        return GGUFError(path, found, "Use another conversion of it.", error_summary(error))

    with wrap_errors(path, explain):
        key_map, shapes = _targets(model, clip)
        if lora_files.has_llama_cpp_names(file):
            named = _for_its_encoder(file, tensors, clip)
        else:
            named = _with_known_names(file, tensors, key_map)
        lora = _WatchedLora(fitted_to(path, named, shapes))
        patches = comfy.lora.load_lora(lora, key_map, log_missing=False)
    if not patches:
        found = f"none of its tensors, such as {some(tensors, 2)}, is for what is connected"
        raise GGUFError(path, found, _CONNECT_ITS_MODEL)
    unused = sorted(lora.keys() - lora.read)
    if clip is None and strength_clip == 0:
        unused = [key for key in unused if not _FOR_AN_ENCODER.match(key)]
    if unused:
        message = "lazygguf: %s: what is connected has no place for %s, which are left out. %s"
        logger.warning(message, printable(path), some(unused), _CONNECT_ITS_MODEL)
    used = {key: tensor for key, tensor in lora.items() if key in lora.read}
    return comfy.sd.load_lora_for_models(model, clip, used, strength_model, strength_clip)
