"""Living beside other packs: clashes of node ids, and what MultiGPU needs of us."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from types import ModuleType

import comfy.sd
import folder_paths
import nodes as comfy_nodes

from ...quant.tensor import StateDict
from ..text_encoders.clip_loader import build_clip, load_clip_patcher
from ..text_encoders.state_dicts import EncoderStateDict, read_state_dicts
from . import as_comfyui_gguf

logger = logging.getLogger("lazygguf")

_OUR_FOLDER = Path(__file__).resolve().parents[2]


class TwoStepLoading:
    """The two halves of ComfyUI-GGUF's CLIP loaders, which MultiGPU calls itself."""

    def load_data(self, ckpt_paths: Sequence[str]) -> list[EncoderStateDict]:
        state_dicts = read_state_dicts(ckpt_paths)
        for state_dict in state_dicts:
            state_dict.as_read = dict(state_dict)
        return state_dicts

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
        for state_dict in state_dicts:
            state_dict.forget_files_if_altered()
        type_name = getattr(clip_type, "name", clip_type).lower()
        clip = build_clip(state_dicts, type_name)
        clip.patcher.cached_patcher_init = (load_clip_patcher, (clip_paths, type_name))
        return clip


def _installed_packs() -> list[Path]:
    """Return the enabled packs, whether they load before us or after. Ours is among them."""
    roots = filter(os.path.isdir, folder_paths.get_folder_paths("custom_nodes"))
    packs = (pack for root in roots for pack in sorted(Path(root).iterdir()))
    return [pack for pack in packs if pack.suffix != ".disabled"]


def _maps_node_ids(pack: Path, node_ids: Collection[str]) -> bool:
    """Say whether a pack's source seems to map one of these node ids to a class."""
    mapping = re.compile(rf"""["']({"|".join(node_ids)})["']\s*:\s*[A-Z]\w*\s*[,}}]""")
    sources = [pack / "__init__.py", pack / "nodes.py"]
    readable = [source for source in sources if os.access(source, os.R_OK)]
    return any(mapping.search(path.read_text("utf-8", errors="replace")) for path in readable)


def _packs_with_node_ids(node_ids: Collection[str], packs: list[Path]) -> list[str]:
    # Those already loaded are certain, however they spell their mapping.
    earlier = (comfy_nodes.NODE_CLASS_MAPPINGS.get(name) for name in node_ids)
    folders = {getattr(node, "RELATIVE_PYTHON_MODULE", "").partition(".")[2] for node in earlier}
    found = {name: name for name in folders - {"", _OUR_FOLDER.name}}
    for pack in packs:
        if pack.resolve() != _OUR_FOLDER and _maps_node_ids(pack, node_ids):
            found[pack.name] = str(pack)
    return list(found.values())


def _multigpu_misses_us(packs: list[Path]) -> bool:
    """Say whether MultiGPU is installed but will offer no GGUF nodes.

    It has them only beside a folder of ComfyUI-GGUF's name, in any case or punctuation.
    """
    names = [re.sub(r"[\W_]", "", pack.name.lower()) for pack in packs]
    return any(name.startswith("comfyuimultigpu") for name in names) and "comfyuigguf" not in names


def announce(package: ModuleType, node_ids: Collection[str]) -> None:
    """Warn of packs that have our node ids. If there are none, answer to ComfyUI-GGUF's name."""
    packs = _installed_packs()
    others = _packs_with_node_ids(node_ids, packs)
    for pack in others:
        logger.warning(
            "lazygguf: %s registers the same node ids, and ComfyUI keeps whichever loads last. "
            "Remove that folder, or add .disabled to its name, and restart.",
            pack,
        )
    if not others:
        as_comfyui_gguf.answer_to_its_name(package)
    if _multigpu_misses_us(packs):
        logger.warning(
            "lazygguf: ComfyUI-MultiGPU offers its GGUF loaders only if it finds a folder named "
            "ComfyUI-GGUF. To get them, rename %s to ComfyUI-GGUF and restart.",
            Path(__file__).absolute().parents[2],
        )
