"""`lazygguf quantize`: from its arguments to the calls in `quantize/`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from ..container import is_gguf_name
from ..encode.prompt_files import read_prompts
from ..errors import GGUFError, printable
from ..quantize import from_comfyui, mixes
from ..quantize.config_sources import ConfigSources
from ..quantize.running import built_in_prompts
from ..quantize.sources import open_model
from ..quantize.write import Options, quantize
from ..storage.new_file import refuse_to_replace
from ..storage.sizes import size_text
from .devices import default_device, device_named
from .progress import progress_bar

BUILT_IN = "builtin"


def config_sources_from(args: argparse.Namespace) -> ConfigSources:
    comfyui = Path(args.comfyui) if args.comfyui else from_comfyui.comfyui_around_the_pack()
    if comfyui and not from_comfyui.is_comfyui(comfyui):
        raise GGUFError(comfyui, "this is not ComfyUI's folder", "Give the one that has main.py.")
    return ConfigSources(like=Path(args.like) if args.like else None, comfyui=comfyui)


def prompts_from(argument: str, built_in: str) -> list[str]:
    prompts = built_in_prompts(built_in) if argument == BUILT_IN else read_prompts(argument)
    if not prompts:
        raise GGUFError(argument, "there is no prompt in it", "Write one on each line.")
    return prompts


def _mix_named(argument: str) -> str:
    name = mixes.ALIASES.get(argument.upper(), argument.upper())
    if name not in mixes.MIXES:
        raise GGUFError(argument, "quantize has no such type", f"It has {', '.join(mixes.MIXES)}.")
    return name


def run(args: argparse.Namespace) -> None:
    if not is_gguf_name(args.output):
        raise GGUFError(args.output, "the loaders list only files that end in .gguf", "Name it so.")
    options = Options(
        _mix_named(args.type or Options.type),
        args.size,
        prompts_from(args.calibrate, "calibration") if args.calibrate else (),
        args.imatrix,
        device_named(args.device or default_device()),
        args.force,
    )
    refuse_to_replace(args.output, [args.like] if args.like else [], args.force)
    model = open_model(args.source, config_sources_from(args))
    with progress_bar("Quantizing") as progress:
        mix = quantize(model, args.output, options, progress)
    print(f"Wrote {printable(args.output)}: {mix}, {size_text(os.path.getsize(args.output))}")
