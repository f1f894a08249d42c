"""Whole loads, encodes and generations through the node. Peak memory needs Linux."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))  # Portable ComfyUI's Python leaves it out.
import contenders
from common import ROOT, import_folder, memory, table
from contenders import medians, timed, tokens_of_length

# Each number of tokens, and how many encodes of it are timed after an untimed one.
LENGTHS = {32: 3, 256: 2}
GENERATED, GENERATIONS = 16, 3
CONTENDERS = ["lazygguf", "int8", "torch-only", "ComfyUI-GGUF", "dense", "llama.cpp"]
COLUMNS = [
    "Load, s",
    "First encode, s",
    *(f"{length} tokens, s" for length in LENGTHS),
    "Generated tokens/s",
    "Peak RAM, GB",
]


def _generation_rate(clip: Any, count: int, runs: int) -> float:
    def generate(count: int) -> list[int]:
        return clip.generate(tokens_of_length(clip, 1), do_sample=False, max_length=count)

    generate(1)
    timings = (timed(lambda: generate(count)) for _ in range(runs))
    return statistics.median(len(generated) / seconds for seconds, generated in timings)


def worker(args: argparse.Namespace) -> None:
    load = contenders.loader(args)
    import torch

    def encode(length: int) -> tuple[float, Any]:
        tokens = tokens_of_length(clip, length)
        return timed(lambda: clip.encode_from_tokens(tokens).cpu())

    # Without our kernels on the CPU, each pass takes so long that one says enough.
    is_slow = args.device == "cpu" and args.worker in ("torch-only", "ComfyUI-GGUF")
    with torch.inference_mode():
        idle = memory("VmRSS")
        loading, clip = timed(load)
        first = encode(min(LENGTHS))[0]
        figures = [None, None] if args.worker == "dense" else [loading, first]
        for length, count in LENGTHS.items():
            if length != min(LENGTHS) and not is_slow:
                encode(length)
            count = 5 if args.device == "gpu" else 1 if is_slow else count
            times, (states, *_) = zip(*(encode(length) for _ in range(count)), strict=True)
            figures.append(statistics.median(times))
            assert states.isfinite().all()
        peak = (memory("VmHWM") - idle) / 1e9 or None
        generates = args.generates and args.worker != "ComfyUI-GGUF"
        amount = (1, 1) if is_slow else (GENERATED, GENERATIONS)
        rate = _generation_rate(clip, *amount) if generates else None
    print(json.dumps([*figures, rate, peak, states[0, :, :8].flatten().tolist()]))


def _llama_bench(args: argparse.Namespace, generates: bool) -> list[Any]:
    """Time llama.cpp with llama-bench, which makes an untimed run before each test."""
    import torch

    def seconds(*test: object) -> float:
        """Return the time with the best of the settings."""
        command = [args.llama_bench, "-m", args.file, "-t", torch.get_num_threads(), "-o", "json"]
        results = [
            result
            for options in args.llama_options or [""]
            for result in json.loads(contenders.output_of([*command, *options.split(), *test]))
        ]
        return min(statistics.median(result["samples_ns"]) for result in results) / 1e9

    encodes = [seconds("-p", length, "-n", 0, "-r", count) for length, count in LENGTHS.items()]
    rate = GENERATED / seconds("-p", 0, "-n", GENERATED, "-r", GENERATIONS) if generates else None
    return [None, None, *encodes, rate, None, None]


def _row(name: str, runs: list[list[Any]], reference: list[float] | None) -> list[object]:
    *columns, states = zip(*runs, strict=True)
    error = contenders.relative_error(states[0], reference) if reference and states[0] else None
    return [name, *medians(columns), error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    contenders.add_arguments(parser)
    parser.add_argument("--llama-bench", type=Path, help="the program, from a native build")
    parser.add_argument(
        "--llama-options", action="append", help="settings to try, such as '-rtr 1 -fa 0,1'"
    )
    parser.add_argument("--model", default="gemma2-2b", help="or qwen3-4b, t5-xxl, umt5-xxl")
    choices = sorted({*CONTENDERS, *contenders.ONE_BACKEND})
    parser.add_argument("--only", nargs="+", choices=choices, default=CONTENDERS)
    args = parser.parse_args()
    args.generates = "t5" not in args.model
    if args.worker:
        return worker(args)
    import_folder("lazygguf", ROOT, run=False)
    from models import MODELS, write_model

    absent = {"ComfyUI-GGUF": not args.peer, "llama.cpp": not args.llama_bench}
    runs: dict[str, list[list[Any]]] = {name: [] for name in args.only if not absent.get(name)}
    shape = MODELS[args.model]
    with tempfile.TemporaryDirectory() as folder:
        args.file = args.file or write_model(Path(folder, "model.gguf"), shape, args.quant)
        size = args.file.stat().st_size / 1e9
        for _ in range(args.repeats):
            for name, found in runs.items():
                if name == "llama.cpp":
                    found.append(_llama_bench(args, args.generates))
                else:
                    found.append(contenders.run_worker(name, args.file, shape.loader_type))
    reference = runs["dense"][0][-1] if "dense" in runs else None
    title = f"{args.model}, {args.quant}, {size:.2f} GB, on the {args.device}"
    rows = (_row(name, found, reference) for name, found in runs.items())
    table(title, ["", *COLUMNS, "Error"], rows)


if __name__ == "__main__":
    main()
