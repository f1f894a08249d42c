"""The options with which `quantize` and `compare` open and run a model."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ..encode.prompts import files_of, read_prompts
from ..encode.prompts.tables import TableOptions
from ..errors import GGUFError
from . import arguments
from .table_options import add_table_options, table_options_from

if TYPE_CHECKING:
    from ..quantize.config_sources import ConfigSources

BUILT_IN = "builtin"


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--like", metavar="MODEL", help="a GGUF file or folder with its config and tokenizer")
    add("--comfyui", metavar="PATH", help="ComfyUI's folder, which has those of most encoders")
    arguments.add_device(parser)
    arguments.add_force(parser)
    add_table_options(parser)


def config_sources_from(args: argparse.Namespace) -> ConfigSources:
    """Return where `--like` and `--comfyui` say to look for a config and a tokenizer."""
    from ..quantize import from_comfyui
    from ..quantize.config_sources import ConfigSources

    comfyui = Path(args.comfyui) if args.comfyui else from_comfyui.comfyui_around_the_pack()
    if comfyui and not from_comfyui.is_comfyui(comfyui):
        raise GGUFError(comfyui, "this is not ComfyUI's folder", "Give the one that has main.py.")
    return ConfigSources(like=Path(args.like) if args.like else None, comfyui=comfyui)


def prompts_from(
    args: argparse.Namespace, argument: str | None, built_in: str
) -> tuple[list[str], list[str]]:
    """Return the prompts that an option names, and the files that they were read from.

    "builtin" stands for the set called `built_in`, and None for no prompts.
    """
    from ..quantize.running import built_in_prompts

    options = table_options_from(args)
    if not argument or argument == BUILT_IN:
        if options != TableOptions():
            name = next(name for name, value in options._asdict().items() if value is not None)
            raise GGUFError(
                f"--{name}", "this option needs a prompt file", "Give both, or neither."
            )
        return built_in_prompts(built_in) if argument else [], []
    prompts = read_prompts(argument, options)
    if not prompts:
        raise GGUFError(argument, "there is no prompt in it", "Write one on each line.")
    return [prompt.text for prompt in prompts], files_of(argument, prompts)
