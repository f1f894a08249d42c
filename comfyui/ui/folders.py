"""Where ComfyUI keeps GGUF files, and what the nodes' menus list."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

import folder_paths

from ...container import is_gguf_name, read_architecture, read_gguf, split_model_of
from ...errors import GGUFError
from ...families.detect import DESTINATIONS, FileKind, identify
from ...families.mmproj import PROJECTOR_ARCHITECTURES
from .. import host

# Other packs know these keys. Each lists the GGUF files in one of ComfyUI's own folders.
UNET, CLIP = "unet_gguf", "clip_gguf"
VAE, CONTROLNET, LORA = "vae_gguf", "controlnet_gguf", "lora_gguf"
_KINDS = {
    CLIP: FileKind.ENCODER,
    UNET: FileKind.DIFFUSION,
    VAE: FileKind.VAE,
    CONTROLNET: FileKind.CONTROLNET,
    LORA: FileKind.LORA,
}
KEYS = tuple(_KINDS)
_COMFYUI_KEYS = {
    key: DESTINATIONS[kind].folder.removeprefix("models/") for key, kind in _KINDS.items()
}
# Users put GGUF files in these too.
_WRONG_KEYS = ("checkpoints", "clip_vision")

# The subfolder of ComfyUI's output folder to which Save as GGUF writes by default.
SAVED = "gguf"
_SAVED_KINDS = (FileKind.DIFFUSION, FileKind.ENCODER, FileKind.IMATRIX)

# By folder: its files, and when it and its subfolders were last changed.
_searches: dict[str, tuple[list[str], dict[str, float]]] = {}


def _saved_folder() -> str:
    return os.path.join(folder_paths.get_output_directory(), SAVED)


def name_within(folder: str, path: str) -> str | None:
    """Return a file's name as a menu of this folder would have it, or None if it is elsewhere."""
    file = Path(os.path.abspath(path))
    base = os.path.abspath(folder)
    return str(file.relative_to(base)) if file.is_relative_to(base) else None


def register_folders() -> None:
    """Add our folder keys, keeping paths from `extra_model_paths.yaml` or other packs."""
    known = folder_paths.folder_names_and_paths
    for key, comfyui_key in _COMFYUI_KEYS.items():
        paths = [*folder_paths.get_folder_paths(comfyui_key), *known.get(key, ([],))[0]]
        paths += [_saved_folder()] if key in (UNET, CLIP) else []
        known[key] = (list(dict.fromkeys(paths)), {".gguf"})


def _one_part_of_each(names: list[str]) -> list[str]:
    """Return the names with only the first part of each split model.

    Where that is absent, another stands in, and choosing it names the missing one.
    """
    models: dict[tuple[str, ...], str] = {}
    for name in sorted(names):
        models.setdefault(split_model_of(name), name)
    return list(models.values())


@functools.lru_cache(maxsize=1024)
def _kind_of(path: str, size: int, modified: float) -> FileKind:
    try:
        return identify(read_gguf(path)).kind
    except GGUFError:  # Choosing it will say what is wrong.
        return FileKind.UNKNOWN


def _is_saved_for_another_loader(key: str, name: str) -> bool:
    """Tell whether a file is of another kind, in the one folder that holds several kinds."""
    path = os.path.join(_saved_folder(), name)
    try:
        kind = _kind_of(path, os.path.getsize(path), os.path.getmtime(path))
    except OSError:
        return False
    is_of_another_kind = kind in _SAVED_KINDS and kind != _KINDS[key]
    return is_of_another_kind and folder_paths.get_full_path(key, name) == path


def _all_names(key: str) -> list[str]:
    register_folders()
    try:
        names = folder_paths.get_filename_list(key)
    except FileNotFoundError:  # ComfyUI's cached list fails once a folder is gone, as output/gguf.
        host.REMOVED_FOLDERS.attempt(lambda: folder_paths.filename_list_cache.pop(key, None))
        names = folder_paths.get_filename_list(key)
    return _one_part_of_each(names)


def gguf_names(key: str) -> list[str]:
    """Return the GGUF files under a folder key, for a menu. No damaged file can break it."""
    return [name for name in _all_names(key) if not _is_saved_for_another_loader(key, name)]


def name_in_menu(key: str, path: str) -> str | None:
    """Return the name under which a loader lists a file, or None if it does not."""
    register_folders()
    names = (name_within(folder, path) for folder in folder_paths.get_folder_paths(key))
    return next(filter(None, names), None)


@functools.lru_cache(maxsize=1024)
def _may_be_projector(path: str, size: int, modified: float) -> bool:
    try:
        has_its_tag = read_architecture(path) in PROJECTOR_ARCHITECTURES
        return has_its_tag and identify(read_gguf(path)).kind == FileKind.PROJECTOR
    except GGUFError:  # Choosing it will say what is wrong.
        return "mmproj" in os.path.basename(path).lower()


def projector_names() -> list[str]:
    found = []
    for name in gguf_names(CLIP):
        with contextlib.suppress(OSError):
            path = folder_paths.get_full_path(CLIP, name)
            if path and _may_be_projector(path, os.path.getsize(path), os.path.getmtime(path)):
                found.append(name)
    return found


def _has_changed(times: dict[str, float]) -> bool:
    try:
        return not times or any(os.path.getmtime(path) != time for path, time in times.items())
    except OSError:
        return True


def _stray_names(folder: str) -> list[str]:
    """Return the GGUF files in a folder where no loader looks.

    ComfyUI's own list of the folder leaves them out. Searching is slow, so the result is kept.
    """
    if folder not in _searches or _has_changed(_searches[folder][1]):
        _searches[folder] = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
    return list(filter(is_gguf_name, _searches[folder][0]))


def _all_stray_names() -> list[str]:
    folders = (folder for key in _WRONG_KEYS for folder in folder_paths.get_folder_paths(key))
    return _one_part_of_each([name for folder in folders for name in _stray_names(folder)])


def names_anywhere() -> list[str]:
    """Return all GGUF files, with those that were put in a folder where no loader looks."""
    strays = host.MISPLACED_FILES.attempt(_all_stray_names) or []
    return sorted({*(name for key in KEYS for name in _all_names(key)), *strays})


def encoder_file_names() -> list[str]:
    return sorted({*folder_paths.get_filename_list(_COMFYUI_KEYS[CLIP]), *gguf_names(CLIP)})


def find(key: str, name: str) -> str | None:
    register_folders()  # Other packs may have added paths since.
    return folder_paths.get_full_path(key, name)


def keys_holding(name: str) -> list[str]:
    """Return the folder keys that have a file of this name, or else one to name in the error."""
    return [key for key in (*KEYS, *_WRONG_KEYS) if find(key, name)] or [UNET]


def folder_of(key: str) -> str:
    return f"models/{_COMFYUI_KEYS.get(key, key)}"


def place_of(path: str) -> str | None:
    """Return a file's folder as "output/gguf", or None if it is not in the output folder."""
    name = name_within(folder_paths.get_output_directory(), path)
    return name and Path("output", name).parent.as_posix()


def resolve(key: str, name: str) -> str:
    path = find(key, name)
    if path is None:
        remedy = "Put it there, or refresh the node's list and choose again."
        raise GGUFError(name, f"there is no such file in {folder_of(key)}", remedy)
    return path
