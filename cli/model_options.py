"""The options with which `quantize` and `compare` open and run a model."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ..encode.prompt_files import read_prompts
from ..errors import GGUFError
from . import arguments

if TYPE_CHECKING:
    from ..quantize.config_sources import ConfigSources

BUILT_IN = "builtin"


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--like", metavar="MODEL", help="a GGUF file or folder with its config and tokenizer")
    add("--comfyui", metavar="PATH", help="ComfyUI's folder, which has those of most encoders")
    arguments.add_device(parser)
    arguments.add_force(parser)


def config_sources_from(args: argparse.Namespace) -> ConfigSources:
    """Return where `--like` and `--comfyui` say to look for a config and a tokenizer."""
    from ..quantize import from_comfyui
    from ..quantize.config_sources import ConfigSources

    comfyui = Path(args.comfyui) if args.comfyui else from_comfyui.comfyui_around_the_pack()
    if comfyui and not from_comfyui.is_comfyui(comfyui):
        raise GGUFError(comfyui, "this is not ComfyUI's folder", "Give the one that has main.py.")
    return ConfigSources(like=Path(args.like) if args.like else None, comfyui=comfyui)


def prompts_from(argument: str, built_in: str) -> list[str]:
    """Read the prompt file that an option names, or for "builtin" the set called `built_in`."""
    from ..quantize.running import built_in_prompts

    prompts = built_in_prompts(built_in) if argument == BUILT_IN else read_prompts(argument)
    if not prompts:
        raise GGUFError(argument, "there is no prompt in it", "Write one on each line.")
    return prompts
