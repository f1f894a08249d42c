"""`lazygguf quantize`: from its arguments to the calls in `quantize/`."""

from __future__ import annotations

import argparse
import os

from ..container import is_gguf_name, part_paths
from ..errors import GGUFError, printable
from ..storage.sizes import size_text
from . import arguments
from .model_options import add_model_options, config_sources_from, prompts_from
from .progress import progress_bar
from .type_in_name import point_out_another_type, type_in_name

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
    either("--type", help="a mix, such as Q8_0, Q6_K, IQ4_XS or Q3_K_M (default: OUT's, or Q4_K_M)")
    either("--size", type=arguments.size, help="take the best mix that fits, such as 6GB")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--calibrate", metavar="PROMPTS", help="a file with one prompt per line, or builtin")
    either("--imatrix", metavar="FILE", help="an importance matrix from llama-imatrix")
    add_model_options(parser)


def _spellings() -> dict[str, str]:
    from ..quantize import mixes

    return {name: name for name in mixes.MIXES} | mixes.ALIASES


def _mix_named(argument: str) -> str:
    spellings = _spellings()
    if argument.upper() not in spellings:
        remedy = f"It has {', '.join(dict.fromkeys(spellings.values()))}."
        raise GGUFError(argument, "quantize has no such type", remedy)
    return spellings[argument.upper()]


def mix_in_name(output: str, option: str | None = "--type") -> str | None:
    return type_in_name(output, _spellings(), option)


def require_a_models_name(output: str) -> None:
    """Refuse a name under which the loaders would not find the file."""
    if not is_gguf_name(output):
        raise GGUFError(output, "the loaders list only files that end in .gguf", "Name it so.")
    if len(part_paths(output)) > 1:
        found = "this is the name of one part of a split model"
        raise GGUFError(output, found, "Take the numbers out of it.")


def run(args: argparse.Namespace) -> None:
    from ..quantize.sources import open_model
    from ..quantize.write import Options, quantize
    from ..storage.inputs import InputFiles
    from ..storage.new_file import refuse_to_replace
    from .devices import default_device, device_named

    require_a_models_name(args.output)
    is_chosen = args.type is not None or args.size is not None
    mix = _mix_named(args.type or (not is_chosen and mix_in_name(args.output)) or Options.type)
    prompts, prompt_files = prompts_from(args, args.calibrate, "calibration")
    device = device_named(args.device or default_device())
    options = Options(mix, args.size, prompts, args.imatrix, device, args.force)
    model = open_model(args.source, config_sources_from(args))
    model = model.also_from(InputFiles.named(prompt_files))
    refuse_to_replace(args.output, model.files, args.force)
    if args.type:
        point_out_another_type(args.output, _spellings(), mix)
    with progress_bar("Quantizing") as progress:
        mix = quantize(model, args.output, options, progress)
    if args.size is not None:
        point_out_another_type(args.output, _spellings(), mix)
    print(f"Wrote {printable(args.output)}: {mix}, {size_text(os.path.getsize(args.output))}")
