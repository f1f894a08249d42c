"""`lazygguf demo`: from its arguments to `quantize/demo.py`."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

from ..errors import GGUFError
from .progress import progress_bar

SUMMARY = "quantize t5-base and compare it with the original"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", help="keep the GGUF file here")


def run(args: argparse.Namespace) -> None:
    from ..quantize import demo

    if args.output and os.path.lexists(args.output):
        raise GGUFError(args.output, "this file exists", "Choose another -o.")
    print(f"Downloading {demo.MODEL} (890 MB, once)", file=sys.stderr)
    folder = demo.download()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = args.output or os.path.join(scratch, "t5-base-Q8_0.gguf")
        with progress_bar("Quantizing") as progress:
            demo.write_gguf(folder, path, progress)
        print(demo.compare_with_original(folder, path))
