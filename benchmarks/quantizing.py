"""Times `lazygguf quantize` beside `llama-quantize`, and takes its peak of private memory.

Both read the same BF16 file of random weights at a real model's shape, each in a fresh process and
with a warm file cache. The memory is Linux's `RssAnon`, sampled every 20 ms.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import ROOT, import_folder, table


def measure(command: list[object]) -> tuple[float, int]:
    """Run a command, and return its seconds and its peak of private bytes."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if found := re.search(r"RssAnon:\s+(\d+)", status):
                    peak = max(peak, int(found[1]) * 1024)
            time.sleep(0.02)
        log.seek(0)
        if process.returncode:
            raise SystemExit(log.read().decode(errors="replace")[-2000:])
    return time.perf_counter() - start, peak


def rows(args: argparse.Namespace, source: Path) -> Iterator[list[object]]:
    output = source.with_name("output.gguf")
    for mix in args.types:
        ours = [sys.executable, ROOT, "quantize", source, "-o", output, "--type", mix]
        ours += ["--device", args.device, *(["--calibrate", "builtin"] if args.calibrate else [])]
        commands = {"ours": ours}
        if args.llama_quantize:
            commands["theirs"] = [args.llama_quantize, source, output, mix, os.cpu_count()]
        runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
        for _ in range(args.repeats):
            for name, command in commands.items():
                runs[name].append(measure(command))
                output.unlink()
        seconds = {name: statistics.median(run[0] for run in runs[name]) for name in runs}
        ratio = seconds["ours"] / seconds["theirs"] if "theirs" in seconds else None
        peak = max(run[1] for run in runs["ours"]) / 1e9
        yield [mix, seconds["ours"], seconds.get("theirs"), ratio, peak]


def main() -> None:
    import_folder("lazygguf", ROOT, run=False)
    from models import MODELS, write_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-quantize", metavar="PATH", help="built with GGML_NATIVE=ON")
    parser.add_argument("--model", choices=MODELS, default="gemma2-2b")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q6_K", "Q4_K_M", "Q3_K_M"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--calibrate", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source = write_model(Path(folder, "source.gguf"), MODELS[args.model], "BF16")
        columns = ["Type", "lazygguf, s", "llama-quantize, s", "Ratio", "Private memory, GB"]
        table(f"Quantizing {args.model} on {args.device}", columns, rows(args, source))


if __name__ == "__main__":
    main()
