"""Starts ComfyUI as a library, with no server and no other packs.

This module imports nothing of ComfyUI's until it is asked to start it.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from ...errors import GGUFError, brief
from ...quantize.from_comfyui import is_comfyui


def _import_comfyui(folder: Path, device: torch.device) -> None:
    sys.path.insert(0, str(folder))
    from comfy.cli_args import args

    args.cpu = device.type == "cpu"
    if device.type in ("cuda", "xpu"):  # ComfyUI takes torch's current one.
        getattr(torch, device.type).set_device(device)
    # This comes first, because an old ComfyUI hides the package `utils` behind a module.
    from utils.extra_config import load_extra_path_config

    if (folder / "extra_model_paths.yaml").is_file():
        load_extra_path_config(str(folder / "extra_model_paths.yaml"))
    import nodes  # noqa: F401


def start_comfyui(path: str, device: torch.device) -> None:
    folder = Path(path).resolve()
    if not is_comfyui(folder):
        raise GGUFError(path, "this is not ComfyUI's folder", "Give the one that holds main.py.")
    if running := sys.modules.get("folder_paths"):
        if (other := Path(running.__file__ or "").resolve().parent) != folder:
            found = f"Python has already imported the ComfyUI in {brief(other, 300)}"
            raise GGUFError(path, found, "Run the command from another folder.")
        return
    try:
        _import_comfyui(folder, device)
    except ImportError as error:
        found = f"this Python cannot run ComfyUI ({brief(error)})"
        remedy = "With ComfyUI's own Python, run `python custom_nodes/lazygguf COMMAND`."
        raise GGUFError(path, found, remedy) from error
