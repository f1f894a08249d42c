"""Checks that ComfyUI builds the text encoder that the files hold, and all of it from them.

These checks hold for every model. What is particular to one is in `model_fixes.py`.
"""

from __future__ import annotations

import logging
import math
import re

import comfy.sd

from ...errors import GGUFError, printable, some
from ...families import FAMILIES
from ...families.detect import FileKind, kind_by_names, misplaced
from ...families.names import embedding_length
from ...vocab.tokenizer_files import TOKENIZER_KEYS
from .. import host
from ..layers import GGMLLayer
from ..loading.load_hooks import UNSEEN_LOAD, LoadRecord
from ..loading.unexpected_keys import check_unexpected_keys
from . import type_advice
from .fix_registry import BuildRequest, BuiltEncoder
from .model_fixes import is_ltx_projection
from .state_dicts import EncoderStateDict, titles_of

logger = logging.getLogger("lazygguf")

# Each of these keys of a file should agree with a field of ComfyUI's config for the model.
_HYPERPARAMETERS = {"rope.freq_base": "rope_theta", "attention.head_count": "num_attention_heads"}

# What a file with original names may have from the rest of its model.
_NOT_ENCODER = re.compile(
    r"^(model\.)?(decoder|vision_model|visual_projection)\.|^encoder\.embed_tokens\."
    r"|(position_ids|logit_scale|rotary_emb\.inv_freq)$"
)


def check_state_dict(state_dict: EncoderStateDict) -> None:
    """Refuse, before anything is built, a file that ComfyUI would take for something else."""
    _check_te_model(state_dict)
    kind = FileKind.ENCODER if state_dict.te_model else kind_by_names(state_dict)
    if kind not in (FileKind.ENCODER, FileKind.UNKNOWN):
        raise misplaced(state_dict.path, kind, FileKind.ENCODER)
    # T5-XXL and UMT5-XXL are one `TEModel`, and only the second needs its tokenizer in the file.
    tokenizers = {
        f.tokenizer for f in FAMILIES if state_dict.te_model.startswith(f.te_model_prefixes)
    }
    if len(tokenizers) == 1 and (tokenizer := tokenizers.pop()):
        state_dict.require(tokenizer)


def _check_te_model(state_dict: EncoderStateDict) -> None:
    family, detected = state_dict.family, state_dict.te_model
    if family is None or detected.startswith(family.te_model_prefixes):
        return
    known = any(model.name.startswith(family.te_model_prefixes) for model in comfy.sd.TEModel)
    if family.te_model_prefixes and not known:
        found = f"this ComfyUI is too old for {family.name}"
        raise GGUFError(state_dict.path, found, "Update ComfyUI.")
    raise size_is_lacking(state_dict, detected and f"ComfyUI would take it for {detected}")


def size_is_lacking(state_dict: EncoderStateDict, details: str) -> GGUFError:
    """Return the error for a model of a size that this ComfyUI does not have."""
    model = "model of this size"
    if state_dict.family and state_dict.encoder:
        # At a width that ComfyUI has, something else differs, which `details` names.
        width = (
            "" if state_dict.clip_types else f" ({embedding_length(state_dict.encoder.file)} wide)"
        )
        model = f"{state_dict.family.name} {model}{width}"
    remedy = type_advice.size_remedy(state_dict)
    return GGUFError(state_dict.path, f"this ComfyUI has no {model}", remedy, details)


def does_not_fit(request: BuildRequest, path: str, details: str) -> GGUFError:
    """Return the error for files that do not go with the loader or its type."""
    state_dicts, type_name = request.state_dicts, request.type_name
    files = titles_of(state_dicts) if len(state_dicts) < 3 else "these files"
    found = f"{type_advice.setting_name(state_dicts, type_name)} does not fit {files}"
    return GGUFError(path, found, type_advice.remedy(state_dicts, type_name), details)


def has_other_shapes(request: BuildRequest, state_dict: EncoderStateDict, why: str) -> GGUFError:
    """Return the error for a file whose weights are not those of the model that ComfyUI built.

    The type or the choice of files is to blame where that may be. Otherwise it is the size.
    """
    if len(request.state_dicts) > 2:
        is_choice = bool(state_dict.clip_types)
    else:
        is_choice = type_advice.has_other_types(state_dict, request.type_name)
    if is_choice or state_dict.family is None:
        return does_not_fit(request, state_dict.path, why)
    return size_is_lacking(state_dict, why)


def _require_all_loads_seen(
    request: BuildRequest, clip: comfy.sd.CLIP, loads: list[LoadRecord]
) -> None:
    """Refuse an encoder with a weight that no recorded load has brought from one of the files."""
    roots = (load.root for load in loads if any(map(load.took_from, request.state_dicts)))
    seen = {module for root in roots for module in root.modules()}
    for path, layer in clip.cond_stage_model.named_modules():
        is_filled = isinstance(layer, GGMLLayer) and layer.weight is not None
        if is_filled and "transformer" in path.split(".") and layer not in seen:
            raise host.TEXT_ENCODERS.refusal(UNSEEN_LOAD)


def match_loads(
    request: BuildRequest, clip: comfy.sd.CLIP, loads: list[LoadRecord]
) -> list[BuiltEncoder]:
    """Return the modules that the files went into. Each file must fill one, and no two the same."""
    _require_all_loads_seen(request, clip, loads)
    encoders: list[BuiltEncoder] = []
    for state_dict in request.state_dicts:
        # ComfyUI also offers a file to modules that take none of its keys.
        used = [
            load
            for load in loads
            if load.took_from(state_dict) and len(load.unexpected) < len(state_dict)
        ]
        if not used and not is_ltx_projection(state_dict, request.type_name):
            why = "ComfyUI uses none of this file's weights"
            raise does_not_fit(request, state_dict.path, why)
        for load in used:
            if any(load.root is earlier.root for earlier in encoders):
                raise does_not_fit(request, state_dict.path, "two files fill the same encoder")
            unexpected = [key for key in load.unexpected if key not in TOKENIZER_KEYS]
            encoders.append(
                BuiltEncoder(request, clip, state_dict, load.root, set(load.missing), unexpected)
            )
    return encoders


def check_keys(built: BuiltEncoder) -> None:
    """Refuse the missing and unexpected keys that no fix has accounted for."""
    model, state_dict = type(built.root).__name__, built.state_dict
    if built.unexpected and state_dict.family:
        keys = some(built.unexpected)
        raise has_other_shapes(built.request, state_dict, f"its {model} has no place for {keys}")
    if state_dict.encoder:
        unexpected = [key for key in built.unexpected if not _NOT_ENCODER.search(key)]
        check_unexpected_keys(state_dict.path, unexpected)
    if built.missing:
        keys = some(sorted(built.missing))
        found = f"the file is missing the weights {keys}, which ComfyUI's {model} needs"
        if state_dict.family:  # The file has all that its header promises.
            raise has_other_shapes(built.request, state_dict, found)
        raise GGUFError(state_dict.path, found, "Use a complete file of the model's own encoder.")


def warn_of_other_hyperparameters(built: BuiltEncoder) -> None:
    """Warn where the file's metadata disagrees with the config that ComfyUI runs it with.

    Where the shapes agree, ComfyUI encodes with the config of the model that it knows.
    """
    encoder = built.state_dict.encoder
    if encoder is None or encoder.family is None:
        return
    config = getattr(getattr(built.root, "model", built.root), "config", None)
    for key, field in _HYPERPARAMETERS.items():
        stored = encoder.file.metadata.get(f"{encoder.file.architecture}.{key}")
        used = getattr(config, field, None)
        if not isinstance(stored, int | float) or not isinstance(used, int | float):
            continue
        if not math.isclose(stored, used, rel_tol=1e-6):
            message = "lazygguf: %s has %s %s, but ComfyUI runs it with %s."
            logger.warning(message, printable(built.state_dict.path), field, stored, used)


def check_no_layer_is_empty(request: BuildRequest, clip: comfy.sd.CLIP) -> None:
    """Refuse a CLIP that has a layer without a weight.

    A type can have a whole encoder for which no file was chosen.
    """
    modules = clip.cond_stage_model.named_modules()
    empty = [path for path, m in modules if isinstance(m, GGMLLayer) and m.weight is None]
    if empty:
        parts = some(dict.fromkeys(path.partition(".")[0] for path in empty))
        why = f"the weights of {parts} are missing"
        raise does_not_fit(request, request.state_dicts[0].path, why)
