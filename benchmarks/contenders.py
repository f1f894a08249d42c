"""Loads an encoder with one of the contenders, in a fresh process of the benchmark's script."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from common import ROOT, find_comfyui, import_folder, race, start_comfyui

ONE_BACKEND = [f"{name}-only" for name in ("torch", "llvm", "nvrtc", "hiprtc", "metal")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--peer", type=Path, help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--quant", default="Q4_K_M", help="or IQ, or one type's name")
    parser.add_argument("--file", type=Path, help="a GGUF of that model, in place of a random one")
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--type", help=argparse.SUPPRESS)


def output_of(command: list[Any]) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def run_worker(name: str, file: Path, loader_type: str) -> Any:
    """Run the script as this contender, and return what it prints last."""
    command = [sys.executable, *sys.argv, "--worker", name, "--file", file, "--type", loader_type]
    return json.loads(output_of(command).splitlines()[-1])


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def _use_the_better_operand_order() -> None:
    """Time both orders for each shape. A CPU's BLAS can be twice as fast with the weight first."""
    import torch

    usual, better = torch.nn.functional.linear, {}

    def swapped(x: Any, weight: Any, bias: Any) -> Any:
        out = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
        return out if bias is None else out + bias

    def linear(x: Any, weight: Any, bias: Any = None) -> Any:
        if (shapes := (x.shape, weight.shape)) not in better:
            orders = {"usual": usual, "swapped": swapped}
            times = race({name: partial(f, x, weight, bias) for name, f in orders.items()}, 3)
            better[shapes] = orders[min(times, key=times.__getitem__)]
        return better[shapes](x, weight, bias)

    torch.nn.functional.linear = linear


def loader(args: argparse.Namespace) -> Callable[[], Any]:
    """Return a function that loads the CLIP. Importing and reading the disk are not part of it."""
    if args.worker.endswith("-only"):
        os.environ["LAZYGGUF_KERNELS"] = args.worker.removesuffix("-only")
    with args.file.open("rb") as file:
        while file.read(1 << 24):
            pass
    start_comfyui(args.comfyui, args.device)
    importlib.import_module("nodes")
    import comfy.sd
    import folder_paths
    import torch

    folder_paths.add_model_folder_path("text_encoders", str(args.file.parent))
    is_peer = args.worker == "ComfyUI-GGUF"
    pack = import_folder("peer", args.peer) if is_peer else import_folder("lazygguf", ROOT)
    if args.worker != "dense":
        node = pack.NODE_CLASS_MAPPINGS["CLIPLoaderGGUF"]()
        choice = {"matmul": "int8"} if args.worker == "int8" else {}
        return lambda: node.load_clip(args.file.name, args.type, **choice)[0]
    if args.device == "cpu":
        _use_the_better_operand_order()
    # ComfyUI's own layers dequantize a packed weight as they copy it in.
    weights = pack.loader.gguf_clip_loader(args.file)
    clip_type, options = comfy.sd.CLIPType[args.type.upper()], {"dtype": torch.float32}
    return lambda: comfy.sd.load_text_encoder_state_dicts([weights], None, clip_type, options)


def tokens_of_length(clip: Any, length: int) -> dict[str, Any]:
    """Arbitrary ids, with neither a template nor padding."""
    (key,) = clip.tokenize("a")
    return {key: [[(300 + 97 * n, 1.0) for n in range(length)]]}


def medians(columns: Iterable[Sequence[Any]]) -> list[float | None]:
    """None stands for a figure that a contender does not have."""
    return [None if column[0] is None else statistics.median(column) for column in columns]


def relative_error(found: list[float], expected: list[float]) -> str:
    squares = sum((a - b) ** 2 for a, b in zip(found, expected, strict=True))
    return f"{(squares / sum(b * b for b in expected)) ** 0.5:.0e}"
