"""What the tests use if it is there: ComfyUI, other packs, vocabularies and models on the hub."""

import os
from pathlib import Path

import pytest

from .pack import ROOT


def _find_comfyui():
    if "COMFYUI_PATH" in os.environ:  # Set but empty means none.
        path = os.environ["COMFYUI_PATH"]
        assert not path or Path(path, "comfy/sd.py").is_file(), f"no ComfyUI in {path}"
        return Path(path).resolve() if path else None
    places = (ROOT.parent.parent, Path.home() / "comfy/ComfyUI")
    return next((place for place in places if (place / "comfy/sd.py").is_file()), None)


COMFYUI = _find_comfyui()
VOCABULARIES = ROOT.parent / "shared/vocab"


def other_pack(name):
    """A checkout in the folder that COMFYUI_PACKS_PATH names."""
    folder = os.environ.get("COMFYUI_PACKS_PATH")
    if not folder or not Path(folder, name, "__init__.py").is_file():
        pytest.skip(f"set COMFYUI_PACKS_PATH to a folder that holds {name}")
    return Path(folder, name)


def from_hub(repository, *files):
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(repository, name) for name in files]
        return Path(paths[0]).parent
    except Exception as error:
        pytest.skip(f"{repository} could not be downloaded: {type(error).__name__}")
