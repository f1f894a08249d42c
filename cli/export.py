"""`lazygguf export`: from its arguments to `quantize/export.py`."""

from __future__ import annotations

import argparse
import os

import torch

from ..errors import printable
from ..quantize.export import export
from ..quantize.model import DTYPE_NAMES
from ..storage.sizes import size_text
from .progress import progress_bar


def run(args: argparse.Namespace) -> None:
    type_name = DTYPE_NAMES[getattr(torch, args.dtype)]
    with progress_bar("Exporting") as progress:
        export(args.file, args.output, type_name, args.mmproj, args.force, progress)
    print(f"Wrote {printable(args.output)}: {size_text(os.path.getsize(args.output))}")
