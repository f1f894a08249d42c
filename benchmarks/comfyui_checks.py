"""What the checks of ComfyUI add to a load and a first encode, and what proving skipping costs."""

from __future__ import annotations

import argparse
import importlib
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import contenders
from common import ROOT, import_folder, start_comfyui, table
from contenders import run_worker, timed
from prompts import PROMPT

USES = {"umt5-xxl": "wan", "gemma2-2b": "lumina2"}


def _timing(owner: Any, name: str, seconds: list[float], running: list[str]) -> None:
    """Add the time of each call of a function to `seconds`, unless it is inside another's."""
    function = getattr(owner, name)

    def timed_call(*args: Any) -> Any:
        running.append(name)
        taken, result = timed(lambda: function(*args))
        running.pop()
        seconds.extend([] if running else [taken])
        return result

    setattr(owner, name, timed_call)


def worker(args: argparse.Namespace) -> list[float]:
    start_comfyui(args.comfyui, "cpu")
    encode = importlib.import_module("nodes").CLIPTextEncode().encode
    import folder_paths
    import torch

    folder_paths.add_model_folder_path("text_encoders", str(args.file.parent))
    loader = import_folder("lazygguf", ROOT).NODE_CLASS_MAPPINGS["CLIPLoaderGGUF"]()
    verdicts = sys.modules["lazygguf.comfyui.text_encoders.skipping.verdicts"]
    seconds: list[float] = []
    running: list[str] = []
    _timing(sys.modules["lazygguf.comfyui.feature"].Feature, "fault", seconds, running)
    for name in ("source_digest", "is_trusted"):
        _timing(verdicts, name, seconds, running)
    if args.worker == "untested":
        verdicts.TESTED_SOURCE = ""
    text = " ".join(PROMPT.split()[:8])
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        folder_paths.set_user_directory(folder)
        load, (clip,) = timed(lambda: loader.load_clip(args.file.name, args.type))
        first, in_checks = timed(lambda: encode(clip, text))[0], sum(seconds)
        assert all(verdicts.known().values()), verdicts.known()
        return [load + first, in_checks, timed(lambda: encode(clip, text))[0]]


def _row(name: str, path: Path, loader_type: str, repeats: int) -> list[object]:
    def medians(task: str) -> Iterator[float]:
        runs = [run_worker(task, path, loader_type) for _ in range(repeats)]
        return map(statistics.median, zip(*runs, strict=True))

    (whole, checks, _), (_, with_proofs, prompt) = medians("tested"), medians("untested")
    added = f"{checks / (whole - checks):.1%}"
    return [name, whole, checks * 1e3, added, (with_proofs - checks) * 1e3, prompt * 1e3]


def _rows(args: argparse.Namespace) -> Iterator[list[object]]:
    from models import MODELS, write_model

    if args.t5_base:
        yield _row("t5-base", args.t5_base.resolve(), "stable_audio", args.repeats)
    for name, loader_type in USES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = write_model(Path(folder, "model.gguf"), MODELS[name], "Q4_K_M")
            yield _row(name, path, loader_type, args.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    contenders.add_arguments(parser)
    parser.add_argument("--t5-base", type=Path, help="a file from `lazygguf demo -o`")
    args = parser.parse_args()
    if args.worker:
        return print(json.dumps(worker(args)))
    start_comfyui(args.comfyui, "cpu")
    import_folder("lazygguf", ROOT, run=False)
    columns = [
        "",
        "Load and first encode, s",
        "Checks, ms",
        "Added",
        "Proofs, ms",
        "A prompt, ms",
    ]
    table("A prompt of eight words, in fresh processes", columns, _rows(args))


if __name__ == "__main__":
    main()
