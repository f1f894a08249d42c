"""Where ComfyUI keeps GGUF files, and what the nodes' menus list."""

from __future__ import annotations

import folder_paths

from ..container import is_later_part
from ..errors import GGUFError
from ..families.detect import PLACES, FileKind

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


def find(key: str, name: str) -> str | None:
    register()  # Other packs may have added paths since.
    return folder_paths.get_full_path(key, name)


def key_holding(name: str) -> str:
    """The key whose folders have this file."""
    return CLIP if find(CLIP, name) else UNET


def resolve(key: str, name: str) -> str:
    path = find(key, name)
    if path is None:
        remedy = "Put it there, or refresh the node's list and choose again."
        raise GGUFError(name, f"there is no such file in models/{_COMFYUI_KEYS[key]}", remedy)
    return path
