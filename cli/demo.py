"""`lazygguf demo`: from its arguments to `quantize/demo.py`."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

from . import arguments
from .progress import progress_bar
from .quantize import mix_in_name, require_a_models_name

SUMMARY = "quantize t5-base and compare it with the original"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", help="keep the GGUF file here")
    arguments.add_force(parser)


def run(args: argparse.Namespace) -> None:
    from ..quantize import demo
    from ..storage.inputs import InputFiles
    from ..storage.new_file import refuse_to_replace

    mix = demo.MIX
    if args.output:
        require_a_models_name(args.output)
        refuse_to_replace(args.output, InputFiles(), args.force)
        mix = mix_in_name(args.output, option=None) or mix
    print(f"Downloading {demo.MODEL} (890 MB, once)", file=sys.stderr)
    folder = demo.download()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = args.output or os.path.join(scratch, f"t5-base-{mix}.gguf")
        with progress_bar("Quantizing") as progress:
            demo.write_gguf(folder, path, mix, args.force, progress)
        print(demo.compare_with_original(folder, path, mix))
