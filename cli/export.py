"""`lazygguf export`: from its arguments to `quantize/export.py`."""

from __future__ import annotations

import argparse
import os

from ..errors import printable
from ..storage.sizes import size_text
from . import arguments
from .progress import progress_bar
from .type_in_name import point_out_another_type, type_in_name

SUMMARY = "turn a GGUF file into a safetensors file"


def add_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="OUT", help="the safetensors file to write")
    add(
        "--dtype",
        choices=arguments.DTYPES,
        help="for quantized weights (default: OUT's, or float16)",
    )
    add("--mmproj", default="auto", help="a projector to include, auto (default) or none")
    arguments.add_force(parser)


def run(args: argparse.Namespace) -> None:
    import torch

    from ..quantize.export import export
    from ..storage.safetensors_stream import DTYPE_NAMES

    spellings = {name: name for name in arguments.DTYPES}
    dtype = (
        args.dtype
        or type_in_name(args.output, spellings, "--dtype", with_quants=False)
        or "float16"
    )
    type_name = DTYPE_NAMES[getattr(torch, dtype)]
    with progress_bar("Exporting") as progress:
        export(args.file, args.output, type_name, args.mmproj, args.force, progress)
    point_out_another_type(args.output, spellings, dtype, with_quants=False)
    print(f"Wrote {printable(args.output)}: {size_text(os.path.getsize(args.output))}")
