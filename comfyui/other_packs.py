"""Living beside other packs: the names that they call on ComfyUI-GGUF, and clashes of node ids."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import folder_paths
import nodes as comfy_nodes

from . import text_encoder as encoders
from .patcher import attach
from .state_dicts import EncoderStateDict, read_state_dicts

logger = logging.getLogger("lazygguf")

_HOME = Path(__file__).resolve().parents[1]


class GGUFModelPatcher:
    """KJNodes and Lora-Manager call `GGUFModelPatcher.clone(patcher)` on a model of their own."""

    @staticmethod
    def clone(patcher: Any, *args: Any, **kwargs: Any) -> Any:
        return attach(patcher.clone(*args, **kwargs))


class TwoStepLoading:
    """MultiGPU calls a CLIP loader's two halves itself."""

    def load_data(self, ckpt_paths: Sequence[str]) -> list[EncoderStateDict]:
        return read_state_dicts(ckpt_paths)

    def load_patcher(
        self, clip_paths: Sequence[str], clip_type: Any, clip_data: Sequence[Any]
    ) -> Any:
        slots = [
            data if isinstance(data, EncoderStateDict) else EncoderStateDict(path, data)
            for path, data in zip(clip_paths, clip_data, strict=False)
        ]
        type_name = getattr(clip_type, "name", clip_type).lower()
        clip = encoders.build_clip(slots, type_name)
        clip.patcher.cached_patcher_init = (encoders.fresh_patcher, (clip_paths, type_name))
        return clip


def rivals(node_ids: Collection[str]) -> list[Path]:
    """Other installed packs that map one of these ids, whether they load before us or after."""
    mapping = re.compile(rf"""["']({"|".join(node_ids)})["']\s*:\s*[A-Z]\w*\s*[,}}]""")
    found = []
    for root in filter(os.path.isdir, folder_paths.get_folder_paths("custom_nodes")):
        for pack in sorted(Path(root).iterdir()):
            sources = [
                pack / name
                for name in ("__init__.py", "nodes.py")
                if os.access(pack / name, os.R_OK)
            ]
            if pack.suffix != ".disabled" and pack.resolve() != _HOME:
                texts = (source.read_text("utf-8", errors="replace") for source in sources)
                found += [pack] if any(map(mapping.search, texts)) else []
    return found


def announce(package: ModuleType, node_ids: Collection[str]) -> None:
    # Those already loaded are certain, however they spell their mapping.
    earlier = (comfy_nodes.NODE_CLASS_MAPPINGS.get(name) for name in node_ids)
    folders = {getattr(node, "RELATIVE_PYTHON_MODULE", "").partition(".")[2] for node in earlier}
    others = {pack.name: str(pack) for pack in rivals(node_ids)}
    others = {name: name for name in folders - {"", _HOME.name}} | others
    for pack in others.values():
        logger.warning(
            "lazygguf: %s registers the same node ids, and ComfyUI keeps whichever loads last. "
            "Remove that folder, or add .disabled to its name, and restart.",
            pack,
        )
    if not others:  # KJNodes looks for a module whose name ends like this.
        sys.modules.setdefault("lazygguf/ComfyUI-GGUF", package)
