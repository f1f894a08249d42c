"""`lazygguf encode` on short captions: the time and peak RAM of the whole command.

`-o` and `--output-dir` run the same batches, and differ in what they hold in RAM.
"""

from __future__ import annotations

import argparse
import itertools
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ROOT, table

# Each caption has one from each list. The last two may be left out.
PARTS = [
    ["a red", "a small", "an old", "a white", "a happy", "a young", "a large", "a black"],
    ["dog", "cat", "horse", "bird", "woman", "man", "child", "robot", "bear", "fox"],
    ["sitting", "running", "sleeping", "standing", "playing", "eating"],
    ["", "in the snow", "on a beach", "in a kitchen", "under a tree", "by the river"],
    ["", "at night", "at sunset", "in the rain", "seen from above"],
]


def write_captions(path: Path, count: int) -> Path:
    """Write captions that all differ, because the command would encode equal ones once."""
    captions = [" ".join(filter(None, parts)) for parts in itertools.product(*PARTS)]
    path.write_text("\n".join(random.Random(0).sample(captions, count)), "utf-8")
    return path


def run(*arguments: object) -> tuple[float, float]:
    """Run `lazygguf encode`, and return its seconds and its peak RAM, which is in GB on Linux."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, (ROOT, "encode", *arguments))]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit("lazygguf failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a text encoder, such as that of `demo -o`")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--counts", type=int, nargs=2, default=[1000, 10_000])
    args = parser.parse_args()
    few, many = args.counts
    turns = [("--output-dir", few)] * args.repeats + [("--output-dir", many), ("-o", many)]
    runs: dict[tuple[str, int], list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        for flag, count in turns:
            captions = write_captions(Path(folder, "captions.txt"), count)
            output.mkdir()
            options = ["-f", captions, flag, output / "encodings", "--device", args.device]
            runs.setdefault((flag, count), []).append(run(args.file, *options))
            shutil.rmtree(output)
    rows = (
        [f"`{flag}`", count, *map(statistics.median, zip(*found, strict=True))]
        for (flag, count), found in runs.items()
    )
    table(f"{args.file.name} on {args.device}", ["", "Captions", "Time, s", "Peak RAM, GB"], rows)


if __name__ == "__main__":
    main()
