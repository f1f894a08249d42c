"""A LoRA's file as the state dict that `comfy.lora.load_lora` reads.

calcuis's converter and stable-diffusion.cpp keep the names of the safetensors file. llama.cpp's
converter and molbal's write an adapter: `NAME.lora_a`, `NAME.lora_b` and one alpha in the header.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from ..container import GGUFFile
from ..dequant import dequantize_tensor, swap_column_groups, swap_row_groups
from ..errors import GGUFError, brief, naming_lack_of_memory, some
from ..families import names
from ..families.schema import Family
from ..quant.tensor import StateDict, is_quantized, pack_floats, params_of
from .lora_shapes import does_not_fit, with_first_axes
from .read import check_plain_tensors, map_tensors
from .stored import StoredWeights
from .text_encoder import undo_converter_steps

# Gives a layer of an adapter the name by which `comfy.lora`'s key map knows it.
LayerName = Callable[[str], str]

_ADAPTER_FACTOR = re.compile(r"(.+?)(?:\.weight)?\.lora_([ab])")
_LLAMA_CPP_NAME = re.compile(r"((enc|dec)\.)?(blk\.\d+|token_embd|output(_norm)?)\.")


def read_lora_tensors(file: GGUFFile) -> StateDict:
    """Return a LoRA's tensors under their stored names, dense and in memory of their own."""
    if "adapter.alora.invocation_tokens" in file.metadata:
        found = "this is an activated LoRA, which applies only after certain tokens"
        raise GGUFError(file.path, found, "ComfyUI cannot run one. Use a plain LoRA.")
    if (kind := file.get("adapter.type", "lora")) != "lora":
        found = f"this is an adapter of the type '{brief(kind)}'"
        raise GGUFError(file.path, found, "ComfyUI cannot run one. Use a LoRA.")
    stored = map_tensors(file)
    check_plain_tensors(stored)
    with naming_lack_of_memory(file.path):
        tensors = {
            name: dequantize_tensor(tensor) if is_quantized(tensor) else tensor.clone()
            for name, tensor in stored.items()
        }
    factors = {match.groups() for match in map(_ADAPTER_FACTOR.fullmatch, tensors) if match}
    if halves := sorted(
        layer for layer, _ in factors if not {(layer, "a"), (layer, "b")} <= factors
    ):
        raise GGUFError(file.path, f"this LoRA has only one of the two factors of {some(halves)}")
    return with_first_axes(tensors)


def has_llama_cpp_names(file: GGUFFile) -> bool:
    return any(map(_LLAMA_CPP_NAME.match, file.tensors))


def with_comfyui_names(file: GGUFFile, tensors: StateDict, layer_name: LayerName) -> StateDict:
    """Give an adapter's factors ComfyUI's names, and each layer the header's alpha."""
    alpha = file.get("adapter.lora.alpha", 0.0)
    if not math.isfinite(alpha):
        raise GGUFError(file.path, f"adapter.lora.alpha is {alpha}")
    lora = {}
    for name, tensor in tensors.items():
        if match := _ADAPTER_FACTOR.fullmatch(name):
            layer = layer_name(match[1])
            name = f"{layer}.lora_{'down' if match[2] == 'a' else 'up'}.weight"
            if alpha:  # Without one, both llama.cpp and ComfyUI scale by 1.
                lora[f"{layer}.alpha"] = torch.tensor(alpha)
        lora[name] = tensor
    return lora


def undo_lora_conversion(
    file: GGUFFile, tensors: StateDict, family: Family, base: GGUFFile, prefix: str
) -> StateDict:
    """Return llama.cpp's adapter for the encoder in `base`, as a LoRA of its keys under `prefix`.

    The converter reorders a factor as it does the weight. An adapter lacks the head counts that
    undo that, so the steps are undone on the encoder's packed weights, which only record the order.
    """
    stored = map_tensors(base)
    used = {name: pack_floats(stored[name]) for name in names.used_tensors(family, base)}
    norms = {name: new for name, new in tensors.items() if name in used and new.ndim == 1}
    # Only Ollama's encoders have this key, and it says nothing of an adapter.
    metadata = {k: v for k, v in base.metadata.items() if not k.endswith(".v_head_reordered")}
    hparams = GGUFFile(base.path, metadata, base.tensors)
    weights, trained = StoredWeights(used), StoredWeights(used | norms)
    for each in (weights, trained):
        undo_converter_steps(family, hparams, each)

    def layer_name(layer: str) -> str:
        key = names.comfyui_name(family, f"{layer}.weight")
        return prefix + key.removesuffix(".weight") if key else layer

    restored = {name: tensor for name, tensor in tensors.items() if name not in norms}
    for name, norm in norms.items():
        if norm.shape != used[name].shape:
            raise does_not_fit(file.path, name, tuple(norm.shape), tuple(used[name].shape))
        key = layer_name(name.removesuffix(".weight"))
        restored[f"{key}.diff"] = trained.dense(name) - weights.dense(name)
    for name in weights:
        a, b = f"{name}.lora_a", f"{name}.lora_b"
        if a in tensors and b in tensors:
            restored[a], restored[b] = _in_order(file, name, tensors[a], tensors[b], weights[name])
    return with_comfyui_names(file, restored, layer_name)


def _in_order(
    file: GGUFFile, name: str, down: Tensor, up: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the two factors of a weight, with the order that its rows and columns were given."""
    if name == "token_embd.weight":  # llama.cpp looks the tokens up in `lora_a`.
        return up.T.contiguous(), down
    if (len(up), *down.shape[1:]) != weight.shape:
        raise does_not_fit(file.path, name, (len(up), *down.shape[1:]), tuple(weight.shape))
    if is_quantized(weight) and (rows := params_of(weight).row_groups):
        up = swap_row_groups(up, rows, axis=0)
    if is_quantized(weight) and (columns := params_of(weight).column_groups):
        down = swap_column_groups(down, *columns[::-1])
    return down, up
