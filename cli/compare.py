"""`lazygguf compare`: from its arguments to the calls in `quantize/`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json

from ..errors import GGUFError
from . import arguments
from .model_options import BUILT_IN, add_model_options, config_sources_from, prompts_from
from .progress import progress_bar

SUMMARY = "measure what a quant loses"


def add_options(parser: argparse.ArgumentParser) -> None:
    add, path = parser.add_argument, arguments.positional
    add("a", metavar="A", type=path, help="the original: a folder, safetensors or GGUF file")
    add("b", metavar="B", type=path, help="another version of the same model")
    add("--prompts", default=BUILT_IN, metavar="PATH", help="a file with one prompt per line")
    add("--plot", metavar="OUT.svg", help="draw the errors")
    add("--json", action="store_true", help="print JSON, with each tensor and prompt")
    arguments.add_matmul(parser, "B")
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    from ..quantize import comparison_text
    from ..quantize.compare import compare
    from ..quantize.sources import open_model
    from ..storage.inputs import InputFiles
    from ..storage.new_file import new_file
    from .devices import default_device, device_named

    if args.plot and not args.plot.lower().endswith(".svg"):
        raise GGUFError(args.plot, "the chart is an SVG file", "End its name in .svg.")
    prompts, prompt_files = prompts_from(args, args.prompts, "comparison")
    device = args.device or default_device()
    a, b = (
        open_model(path, config_sources_from(args), to_compare=True) for path in (args.a, args.b)
    )
    inputs = a.files | b.files | InputFiles.named(prompt_files)
    chart = new_file(args.plot, 0, inputs, args.force) if args.plot else contextlib.nullcontext()
    with chart as partial, progress_bar("Comparing") as progress:
        result = compare(a, b, prompts, device_named(device), progress, args.matmul)
        inputs.require_unchanged()
        if partial:
            partial.write_text(comparison_text.as_svg(result), "utf-8")
    if args.json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        print(comparison_text.comparison_as_text(result))
