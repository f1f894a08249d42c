"""Whole loads and encodes through the node, each in a fresh process. Peak memory needs Linux."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import ROOT, find_comfyui, import_folder, memory, start_comfyui, table

LENGTHS = (32, 256)
CONTENDERS = ["lazygguf", "torch-only", "ComfyUI-GGUF", "dense", "llama-bench"]
ONE_BACKEND = [f"{name}-only" for name in ("llvm", "triton", "nvrtc", "hiprtc", "metal")]


def _load(args: argparse.Namespace) -> Any:
    """A function that loads the CLIP. Importing is not part of it."""
    import comfy.sd
    import folder_paths
    import torch

    folder_paths.add_model_folder_path("text_encoders", str(args.file.parent))
    pack = (
        import_folder("peer", args.peer)
        if args.worker == "ComfyUI-GGUF"
        else import_folder("lazygguf", ROOT)
    )
    if args.worker != "dense":
        return lambda: pack.NODE_CLASS_MAPPINGS["CLIPLoaderGGUF"]().load_clip(
            args.file.name, args.type
        )[0]
    # ComfyUI's own layers dequantize a packed weight as they copy it in.
    weights, clip_type = (
        pack.loader.gguf_clip_loader(args.file),
        comfy.sd.CLIPType[args.type.upper()],
    )
    return lambda: comfy.sd.load_text_encoder_state_dicts(
        [weights], None, clip_type, {"dtype": torch.float32}
    )


def worker(args: argparse.Namespace) -> None:
    if args.worker.endswith("-only"):
        os.environ["LAZYGGUF_KERNELS"] = args.worker.removesuffix("-only")
    with args.file.open("rb") as file:  # So that the disk plays no part.
        while file.read(1 << 24):
            pass
    start_comfyui(args.comfyui, args.device)
    importlib.import_module("nodes")
    import torch

    with torch.inference_mode():
        load, idle, start = _load(args), memory("VmRSS"), time.perf_counter()
        clip, figures = load(), []
        figures.append(None if args.worker == "dense" else time.perf_counter() - start)
        (key,) = clip.tokenize("a")
        for length in LENGTHS:
            tokens, times = {key: [[(300 + 97 * n, 1.0) for n in range(length)]]}, []
            # On a GPU the first pass also moves the weights, and the median leaves it out.
            for _ in range(1 if args.device == "cpu" else 5):
                start = time.perf_counter()
                states = clip.encode_from_tokens(tokens).cpu()
                times.append(time.perf_counter() - start)
            figures.append(statistics.median(times))
            assert states.isfinite().all()
    peak = (memory("VmHWM") - idle) / 1e9 or None
    print(json.dumps([*figures, peak, states[0, :, :8].flatten().tolist()]))


def measure(name: str, args: argparse.Namespace) -> list[Any]:
    if name == "llama-bench":
        command = [
            name,
            "-m",
            args.file,
            "-p",
            ",".join(map(str, LENGTHS)),
            "-n",
            "0",
            "-r",
            "1",
            "-o",
            "json",
        ]
        command += ["-t", str(os.cpu_count()), "--no-warmup"]
    else:
        command = [
            sys.executable,
            __file__,
            *sys.argv[1:],
            "--worker",
            name,
            "--file",
            args.file,
            "--type",
            args.type,
        ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stderr[-2000:]}")
    if name == "llama-bench":
        return [None, *(test["avg_ns"] / 1e9 for test in json.loads(done.stdout)), None, None]
    return json.loads(done.stdout.splitlines()[-1])


def _row(name: str, runs: list[list[Any]], reference: list[float] | None) -> list[object]:
    *columns, states = zip(*runs, strict=True)
    medians = [None if column[0] is None else statistics.median(column) for column in columns]
    if not reference or not states[0]:
        return [name, *medians, None]
    squares = sum((a - b) ** 2 for a, b in zip(states[0], reference, strict=True))
    return [name, *medians, f"{(squares / sum(b * b for b in reference)) ** 0.5:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--peer", type=Path, help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--model", default="gemma2-2b", help="or qwen3-4b, t5-xxl, umt5-xxl")
    parser.add_argument("--quant", default="Q4_K_M", help="or IQ, or one type's name")
    parser.add_argument("--file", type=Path, help="a GGUF of that model, in place of a random one")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS + ONE_BACKEND, default=CONTENDERS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--type", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return worker(args)
    import_folder("lazygguf", ROOT, run=False)
    from models import MODELS, write_model

    absent = {"ComfyUI-GGUF": not args.peer, "llama-bench": not shutil.which("llama-bench")}
    runs: dict[str, list[list[Any]]] = {name: [] for name in args.only if not absent.get(name)}
    with tempfile.TemporaryDirectory() as folder:
        args.type = MODELS[args.model].loader_type
        args.file = args.file or write_model(
            Path(folder, "model.gguf"), MODELS[args.model], args.quant
        )
        size = args.file.stat().st_size / 1e9
        title = f"{args.model}, {args.quant}, {size:.2f} GB, on the {args.device}"
        for _ in range(args.repeats):
            for name, found in runs.items():
                found.append(measure(name, args))
    reference = runs["dense"][0][-1] if "dense" in runs else None
    columns = [
        "",
        "Load, s",
        *(f"{length} tokens, s" for length in LENGTHS),
        "Peak RAM, GB",
        "Error",
    ]
    table(title, columns, (_row(name, found, reference) for name, found in runs.items()))


if __name__ == "__main__":
    main()
