"""A text encoder's file, and its projector's, as the state dict that ComfyUI expects."""

from __future__ import annotations

import torch
from torch import Tensor

from ..container import GGUFFile
from ..dequant import dequantize_tensor
from ..errors import GGUFError, brief, naming_lack_of_memory, some
from ..families import names, original_names, validate
from ..families.detect import IdentifiedFile
from ..families.fixups import fold_nvfp4_scales
from ..families.mmproj import Mmproj, warn_of_leaving_out
from ..families.schema import Family, Schema
from ..quant.tensor import StateDict, pack_floats, pack_halves
from ..vocab.tokenizer_files import TOKENIZER_KEYS
from .read import LARGE_BYTES, check_plain_tensors, map_tensors
from .scales import USE_A_GGML_TYPE, apply_scales
from .stored import StoredWeights

# The converter stores Llama 3.1's RoPE scaling under this name, as a divisor for each frequency.
ROPE_FREQS = "rope_freqs.weight"


def read_text_encoder(
    encoder: IdentifiedFile, tower: StateDict | None, pack: bool = False
) -> StateDict:
    """Read all that ComfyUI loads from a file: the language model, its tower and its tokenizer.

    With `pack`, matrices of floats are packed weights too, and so none of them is copied.
    """
    file, family = encoder.file, encoder.family
    if family is None:
        return _read_original_names(encoder, pack)
    state_dict, width = read_language_model(family, file, pack), names.embedding_length(file)
    if tower is None:
        shapes = family.mmproj_placeholders(width)
        tower = {key: _placeholder(shape) for key, shape in shapes.items()}
    state_dict.update({family.mmproj_prefix(width) + key: tower[key] for key in tower})
    if family.tokenizer:
        data = bytearray(family.tokenizer.rebuild(file))
        state_dict[family.tokenizer.key] = torch.frombuffer(data, dtype=torch.uint8)
    return state_dict


def read_tower(mmproj: Mmproj | None, pack: bool = False) -> StateDict | None:
    """Read a projector's weights. A faulty one that the user did not ask for gives None."""
    if mmproj is None:
        return None
    try:
        return _undo_conversion(mmproj.projector, mmproj.file, pack)
    except GGUFError as error:
        if not mmproj.is_automatic:
            raise
        warn_of_leaving_out(mmproj.file, error)
        return None


def read_language_model(family: Family, file: GGUFFile, pack: bool = False) -> StateDict:
    validate.check_tensors(family, file)
    return _undo_conversion(family, file, pack)


def read_with_rope_freqs(family: Family, file: GGUFFile) -> StateDict:
    """Read the packed language model, with the one tensor of it that ComfyUI has no use for."""
    state_dict = read_language_model(family, file, pack=True)
    if ROPE_FREQS in file.tensors:
        state_dict[ROPE_FREQS] = map_tensors(file)[ROPE_FREQS]
    return state_dict


def _packed_and_checked(weights: StateDict, pack: bool) -> StateDict:
    if pack:
        weights = {
            key: pack_floats(weight) if weight.nbytes > LARGE_BYTES else pack_halves(weight)
            for key, weight in weights.items()
        }
    check_plain_tensors(weights, will_be_copied=False)
    return weights


def undo_converter_steps(schema: Schema, file: GGUFFile, weights: StoredWeights) -> None:
    try:
        with naming_lack_of_memory(file.path):
            for fixup in (fold_nvfp4_scales, *schema.read_fixups):
                fixup(weights, file)
            for step in reversed(schema.converter_steps):
                step.from_gguf(weights, file)
    except GGUFError:
        raise
    except KeyError as error:
        found = f"this {schema.name} file is missing the weights {error}"
        raise GGUFError(file.path, found) from error
    except (ValueError, IndexError, TypeError, RuntimeError) as error:
        # torch and NumPy refuse a wrong shape with any of these.
        raise GGUFError(file.path, f"a weight is misshapen: {brief(error, 200)}") from error


def _undo_conversion(schema: Schema, file: GGUFFile, pack: bool) -> StateDict:
    """Return a file's weights as they were before llama.cpp's converter, under ComfyUI's names."""
    stored = map_tensors(file)
    used = {name: stored[name] for name in names.used_tensors(schema, file)}
    if integers := [name for name, weight in used.items() if not weight.is_floating_point()]:
        found = f"the tensors {some(integers)} hold integers, which llama.cpp cannot run either"
        raise GGUFError(file.path, found, USE_A_GGML_TYPE)
    weights = StoredWeights(_packed_and_checked(used, pack))
    undo_converter_steps(schema, file, weights)
    keys = {name: names.comfyui_name(schema, name) for name in weights}
    if unknown := [name for name, key in keys.items() if key is None]:
        raise GGUFError(
            file.path,
            f"the tensors {some(unknown)} have no place in a {schema.name} model",
            "Use a GGUF of the plain model, made by llama.cpp's converter.",
        )
    return {key: weights[name] for name, key in keys.items() if key}


def _read_original_names(encoder: IdentifiedFile, pack: bool) -> StateDict:
    """Read a file that did not go through llama.cpp's converter, and so has nothing to undo."""
    stored = map_tensors(encoder.file)
    prefix = encoder.original.prefix if encoder.original else ""
    keys = original_names.comfyui_names(stored, prefix)
    state_dict = {key: stored[name] for name, key in keys.items()}
    # Such writers store a tokenizer's bytes as numbers of any type.
    for key in state_dict.keys() & TOKENIZER_KEYS:
        state_dict[key] = dequantize_tensor(state_dict[key]).flatten().long().to(torch.uint8)
    return apply_scales(encoder.file, _packed_and_checked(state_dict, pack), prefix)


def _placeholder(shape: tuple[int, ...]) -> Tensor:
    """Make a tensor with a shape and no memory, which only steers ComfyUI's `detect_te_model`."""
    return torch.zeros(()).expand(shape)


def is_placeholder(weight: Tensor) -> bool:
    return weight.numel() > 1 and not any(weight.stride())
