"""Where ComfyUI keeps GGUF files, and what the nodes' menus list."""

from __future__ import annotations

import os

import folder_paths

from ..container import is_gguf_name, is_later_part, part_paths
from ..errors import GGUFError
from ..families.detect import PLACES, FileKind
from ..families.mmproj import projector_paths_beside

# Other packs know these keys. Each lists the GGUF files in one of ComfyUI's own folders.
UNET, CLIP = "unet_gguf", "clip_gguf"
_COMFYUI_KEYS = {
    UNET: PLACES[FileKind.DIFFUSION].folder.removeprefix("models/"),
    CLIP: PLACES[FileKind.ENCODER].folder.removeprefix("models/"),
}


def register() -> None:
    """Add the two keys, keeping paths that `extra_model_paths.yaml` or other packs gave them."""
    known = folder_paths.folder_names_and_paths
    for key, comfyui_key in _COMFYUI_KEYS.items():
        paths = [*folder_paths.get_folder_paths(comfyui_key), *known.get(key, ([],))[0]]
        known[key] = (list(dict.fromkeys(paths)), {".gguf"})


def gguf_names(key: str) -> list[str]:
    """Files are listed by name alone, so that no damaged file can break a menu."""
    register()
    return [name for name in folder_paths.get_filename_list(key) if not is_later_part(name)]


def encoder_names() -> list[str]:
    return sorted({*folder_paths.get_filename_list(_COMFYUI_KEYS[CLIP]), *gguf_names(CLIP)})


def _find(key: str, name: str) -> str | None:
    register()  # Other packs may have added paths since.
    return folder_paths.get_full_path(key, name)


def key_holding(name: str) -> str:
    """The key whose folders have this file."""
    return CLIP if _find(CLIP, name) else UNET


def resolve(key: str, name: str) -> str:
    path = _find(key, name)
    if path is None:
        remedy = "Put it there, or refresh the node's list and choose again."
        raise GGUFError(name, f"there is no such file in models/{_COMFYUI_KEYS[key]}", remedy)
    return path


def fingerprint(key: str, name: str, with_neighbours: bool = False) -> str:
    """For `IS_CHANGED`. It changes when the file, a part or a projector beside it is replaced."""
    path = _find(key, name)
    if path is None:
        return ""
    paths = part_paths(path)
    if with_neighbours and is_gguf_name(path):
        paths += projector_paths_beside(path)
    stats = (os.stat(path) for path in paths if os.path.exists(path))
    return str([(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
