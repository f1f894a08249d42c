"""The weights that a text encoder's file and ComfyUI's model may rightly not share."""

from __future__ import annotations

import re
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..errors import GGUFError
from .load_hooks import LoadRecord
from .state_dicts import EncoderStateDict

_VISION = ("visual", "vision_model", "multi_modal_projector")
_AUDIO = ("audio_model", "audio_projector")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_SHARED_KV = re.compile(r"model\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.")


class Absent:
    """Stands where a part of the model was left out, and says so when it is needed."""

    def __init__(self, path: str, found: str, remedy: str) -> None:
        self.message = (path, found, remedy)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GGUFError(*self.message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self()


def _replace(root: Module, path: str, stand_in: object) -> None:
    """Outside the module tree, where the patcher neither sizes nor moves it."""
    parent, _, name = path.rpartition(".")
    owner = root.get_submodule(parent)
    if name in owner._modules:
        delattr(owner, name)
    object.__setattr__(owner, name, stand_in)


def is_ignorable_key(root: Any, key: str) -> bool:
    """Whether ComfyUI's model does right to ignore this weight of the file."""
    part = key.removeprefix("model.").partition(".")[0]
    if part in (*_VISION, *_AUDIO):
        return not hasattr(root, part) or (part == "vision_model" and ".std_" in key)
    if part in ("lm_head", "spiece_model", "tekken_model", "tokenizer_json"):
        return True
    # A model without a final norm is one cut short on purpose, as Flux 2's and MiniMax H3's are.
    if getattr(getattr(root, "model", None), "norm", True) is None:
        layer = _LAYER.match(key)
        return part == "norm" or (layer is not None and int(layer[1]) >= len(root.model.layers))
    return False


def _no_projector(slot: EncoderStateDict, sense: str) -> Absent:
    return Absent(
        slot.path,
        f"{sense} needs this encoder's projector (mmproj), and none with that was loaded",
        "Download the mmproj file from the encoder's download page, such as mmproj-F16.gguf, "
        "put it in the same folder, and set the loader's mmproj input to auto.",
    )


def _is_empty(root: Module, part: str, missing: set[str]) -> bool:
    declared = {f"{part}.{key}" for key, _ in root.get_submodule(part).named_parameters()}
    return declared <= missing and any(key.startswith(part + ".") for key in missing)


def close(load: LoadRecord, slot: EncoderStateDict) -> list[str]:
    """Take out the empty parts that text does not need. Returns what else is missing."""
    root: Any = load.root
    missing = set(load.missing)

    def leave_out(path: str, stand_in: object) -> None:
        missing.difference_update([key for key in missing if key.startswith(path + ".")])
        _replace(root, path, stand_in)

    for towers, sense in ((_VISION, "an image"), (_AUDIO, "audio")):
        present = [name for name in towers if name in root._modules]
        if any(_is_empty(root, name, missing) for name in present):
            for name in present:
                leave_out(name, _no_projector(slot, sense))
    if (
        slot.family
        and slot.family.projectors
        and hasattr(root, "generate")
        and not hasattr(root, "preprocess_embed")
    ):
        root.preprocess_embed = _no_projector(slot, "an image")  # The host would drop it unseen.
    if "model.lm_head.weight" in missing:
        found = "generating text needs the output head, which this file does not have"
        leave_out("model.lm_head", Absent(slot.path, found, "Use a GGUF of the whole model."))
    # ComfyUI computes CLIP-L's projection, and no model reads the result.
    if "text_projection.weight" in missing and root.text_projection.in_features == 768:
        missing.remove("text_projection.weight")
        root.text_projection = torch.nn.Identity()
    # Gemma 4's last layers reuse earlier keys and values. Its clipping limits default to none.
    config = getattr(getattr(root, "model", None), "config", None)
    if shared := getattr(config, "num_kv_shared_layers", 0):
        for match in list(filter(None, map(_SHARED_KV.match, missing))):
            if int(match[1]) >= root.num_layers - shared:
                leave_out(match[0].rstrip("."), None)
    return sorted(key for key in missing if not key.endswith(("put_min", "put_max")))


def add_output_head(root: Any, head: Any, dynamic_vram: bool) -> None:
    """Where ComfyUI has no head, it would generate with the embedding table.

    Most users of such a model only encode, so the head stays on disk until it is used. Dynamic
    VRAM does that by itself. The legacy patcher would load the head with the model, so there it is
    kept out of sight, and goes to the device for the length of each generation.
    """
    root.model.config.lm_head = True
    if dynamic_vram:
        root.model.lm_head = head
        return
    _replace(root, "model.lm_head", head)
    model = weakref.ref(root)  # A cycle would keep the model alive after ComfyUI has dropped it.

    def generate(embeds: Tensor, *args: Any, **kwargs: Any) -> Any:
        stored = head.weight
        alive: Any = model()
        head.weight = Parameter(stored.to(embeds.device), False)
        try:
            return type(alive).generate(alive, embeds, *args, **kwargs)
        finally:
            head.weight = stored

    root.generate = generate
