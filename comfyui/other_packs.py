"""Living beside other packs: the names that they call on ComfyUI-GGUF, and clashes of node ids."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from types import ModuleType

import comfy.sd
import folder_paths
import nodes as comfy_nodes
from comfy.model_patcher import ModelPatcher

from ..quant.tensor import StateDict
from .patcher import attach
from .state_dicts import EncoderStateDict, read_state_dicts
from .text_encoder import build_clip, load_clip_patcher

logger = logging.getLogger("lazygguf")

_OUR_FOLDER = Path(__file__).resolve().parents[1]


class GGUFModelPatcher:
    """KJNodes and Lora-Manager call `GGUFModelPatcher.clone(patcher)` on a model of their own."""

    @staticmethod
    def clone(patcher: ModelPatcher, *args: object, **kwargs: object) -> ModelPatcher:
        return attach(patcher.clone(*args, **kwargs))


class TwoStepLoading:
    """MultiGPU calls a CLIP loader's two halves itself."""

    def load_data(self, ckpt_paths: Sequence[str]) -> list[EncoderStateDict]:
        return read_state_dicts(ckpt_paths)

    def load_patcher(
        self,
        clip_paths: Sequence[str],
        clip_type: comfy.sd.CLIPType | str,
        clip_data: Sequence[StateDict],
    ) -> comfy.sd.CLIP:
        state_dicts = [
            data if isinstance(data, EncoderStateDict) else EncoderStateDict(path, data)
            for path, data in zip(clip_paths, clip_data, strict=False)
        ]
        type_name = getattr(clip_type, "name", clip_type).lower()
        clip = build_clip(state_dicts, type_name)
        clip.patcher.cached_patcher_init = (load_clip_patcher, (clip_paths, type_name))
        return clip


def _packs_with_node_ids(node_ids: Collection[str]) -> list[Path]:
    """Other installed packs that map one of these ids, whether they load before us or after."""
    mapping = re.compile(rf"""["']({"|".join(node_ids)})["']\s*:\s*[A-Z]\w*\s*[,}}]""")
    found = []
    for root in filter(os.path.isdir, folder_paths.get_folder_paths("custom_nodes")):
        for pack in sorted(Path(root).iterdir()):
            if pack.suffix == ".disabled" or pack.resolve() == _OUR_FOLDER:
                continue
            sources = [pack / "__init__.py", pack / "nodes.py"]
            readable = [source for source in sources if os.access(source, os.R_OK)]
            if any(mapping.search(path.read_text("utf-8", errors="replace")) for path in readable):
                found.append(pack)
    return found


def announce(package: ModuleType, node_ids: Collection[str]) -> None:
    """Warn of packs that have our node ids. If there are none, answer to ComfyUI-GGUF's name."""
    # Those already loaded are certain, however they spell their mapping.
    earlier = (comfy_nodes.NODE_CLASS_MAPPINGS.get(name) for name in node_ids)
    folders = {getattr(node, "RELATIVE_PYTHON_MODULE", "").partition(".")[2] for node in earlier}
    others = {pack.name: str(pack) for pack in _packs_with_node_ids(node_ids)}
    others = {name: name for name in folders - {"", _OUR_FOLDER.name}} | others
    for pack in others.values():
        logger.warning(
            "lazygguf: %s registers the same node ids, and ComfyUI keeps whichever loads last. "
            "Remove that folder, or add .disabled to its name, and restart.",
            pack,
        )
    if not others:  # KJNodes looks for a module whose name ends like this.
        sys.modules.setdefault("lazygguf/ComfyUI-GGUF", package)
