"""GGUF models in ComfyUI, kept packed. The loader and command work without it too."""

import sys
from importlib.util import find_spec

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]

WEB_DIRECTORY = "./web"
NODE_CLASS_MAPPINGS: dict[str, type] = {}
NODE_DISPLAY_NAME_MAPPINGS: dict[str, str] = {}

if find_spec("folder_paths") and find_spec("comfy"):
    from .comfyui import host

    host.NODES.require()

    from . import dequant, loader, nodes, ops  # noqa: F401  (other packs look for these)
    from .comfyui.compat import other_packs
    from .comfyui.ui import editor, folders, routes

    NODE_CLASS_MAPPINGS.update(nodes.NODE_CLASS_MAPPINGS)
    NODE_DISPLAY_NAME_MAPPINGS.update(nodes.NODE_DISPLAY_NAME_MAPPINGS)
    folders.register_folders()
    with editor.collecting_warnings(to_log_too=True) as _warnings:
        host.OTHER_PACKS.attempt(
            other_packs.announce, sys.modules[__name__], [*NODE_CLASS_MAPPINGS]
        )
    host.NODE_WARNINGS.attempt(routes.register, _warnings)
