"""`lazygguf quantize`: from its arguments to the calls in `quantize/`."""

from __future__ import annotations

import argparse
import os

from ..container import is_gguf_name
from ..errors import GGUFError, printable
from ..storage.new_file import refuse_to_replace
from ..storage.sizes import size_text
from . import arguments
from .model_options import add_model_options, config_sources_from, prompts_from
from .progress import progress_bar

SUMMARY = "make a GGUF file"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        type=arguments.positional,
        help="a model's folder, safetensors or GGUF file",
    )
    add("-o", "--output", required=True, metavar="OUT", help="the GGUF file to write")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--type", help="a mix, such as Q8_0, Q6_K, IQ4_XS or Q3_K_M (default: Q4_K_M)")
    either("--size", type=arguments.size, help="take the best mix that fits, such as 6GB")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--calibrate", metavar="PROMPTS", help="a file with one prompt per line, or builtin")
    either("--imatrix", metavar="FILE", help="an importance matrix from llama-imatrix")
    add_model_options(parser)


def _mix_named(argument: str) -> str:
    from ..quantize import mixes

    name = mixes.ALIASES.get(argument.upper(), argument.upper())
    if name not in mixes.MIXES:
        raise GGUFError(argument, "quantize has no such type", f"It has {', '.join(mixes.MIXES)}.")
    return name


def run(args: argparse.Namespace) -> None:
    from ..quantize.sources import open_model
    from ..quantize.write import Options, quantize
    from .devices import default_device, device_named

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
