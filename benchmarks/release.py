"""Times a release of five calibrated quants beside one such quant, and takes the memory of both.

Each runs in a fresh process, as in `quantizing.py`. The release's time includes its checksums and
measuring its errors. `--cancel` gives the longest wait for a cancel instead.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import ROOT, import_folder, table
from quantizing import measure

TYPES = "Q8_0,Q6_K,Q5_K_M,Q4_K_M,Q3_K_M"


def rows(source: Path, folder: Path, device: str) -> Iterator[list[object]]:
    command = [sys.executable, ROOT, "quantize", source, "--calibrate", "builtin"]
    outputs = {
        "Q4_K_M alone": ["-o", folder / "alone-Q4_K_M.gguf"],
        TYPES: ["--output-dir", folder / "release", "--type", TYPES],
    }
    for name, output in outputs.items():
        seconds, peak = measure([*command, *output, "--device", device])
        yield [name, seconds, peak / 1e9]


def longest_wait(source: Path, folder: Path, device: str) -> float:
    """Return the most seconds between two reports of progress, each of which may cancel."""
    import torch

    from lazygguf.quantize.planning import Options
    from lazygguf.quantize.running import built_in_prompts
    from lazygguf.quantize.sources import open_model
    from lazygguf.quantize.write import quantize

    options = Options(prompts=built_in_prompts("calibration"), device=torch.device(device))
    model, times = open_model(source), [time.perf_counter()]
    quantize(model, str(folder / "m.gguf"), options, lambda _: times.append(time.perf_counter()))
    return max(b - a for a, b in itertools.pairwise([*times, time.perf_counter()]))


def main() -> None:
    import_folder("lazygguf", ROOT, run=False)
    from models import MODELS, write_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a Hugging Face folder, or one of {', '.join(MODELS)}")
    parser.add_argument("--blocks", type=int, help="of such a model of random weights")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cancel", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = Path(args.model), Path(scratch)
        if shape := MODELS.get(args.model):
            shape = shape._replace(blocks=args.blocks or shape.blocks)
            source = write_model(folder / "source.gguf", shape, "BF16")
        if args.cancel:
            print(f"A cancel waits {longest_wait(source, folder, args.device):.1f} s at most.")
        else:
            columns = ["Types", "s", "Private memory, GB"]
            table(f"Calibrating {source.name}", columns, rows(source, folder, args.device))


if __name__ == "__main__":
    main()
