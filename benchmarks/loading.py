"""What a load through the node costs: private memory, and the checks for damage. Needs Linux."""

from __future__ import annotations

import argparse
import ctypes
import gc
import importlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import ROOT, find_comfyui, import_folder, memory, start_comfyui, table
from contenders import run_worker, tokens_of_length


def _private_bytes() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return memory("RssAnon")


def _drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _time_checks(skipped: bool) -> list[float]:
    """Return a list that gains each check's seconds. A check reads only while it is reported."""
    file_check = sys.modules["lazygguf.damage.checks"].FileCheck
    report, seconds = file_check.report, []

    def timed(self: object, findings: object) -> None:
        start = time.perf_counter()
        report(self, () if skipped else findings)
        seconds.append(time.perf_counter() - start)

    file_check.report = timed
    return seconds


def worker(args: argparse.Namespace) -> list[float]:
    start_comfyui(args.comfyui, "cpu")
    importlib.import_module("nodes")
    import folder_paths
    import torch

    folder_paths.add_model_folder_path("text_encoders", str(args.file.parent))
    loader = import_folder("lazygguf", ROOT).NODE_CLASS_MAPPINGS["CLIPLoaderGGUF"]()
    check_seconds = _time_checks(skipped=args.worker == "unchecked")
    mmproj = "mmproj.gguf" if args.file.with_name("mmproj.gguf").exists() else "none"
    _drop_from_page_cache(args.file)
    with torch.inference_mode():
        idle, start = _private_bytes(), time.perf_counter()
        (clip,) = loader.load_clip(args.file.name, args.type, mmproj=mmproj)
        if args.worker == "memory":
            in_all = _private_bytes() - idle
            del clip.tokenizer
            return [in_all, _private_bytes() - idle]
        clip.encode_from_tokens(tokens_of_length(clip, 32))
        return [time.perf_counter() - start, sum(check_seconds)]


def _files(wanted: list[str]) -> Iterator[tuple[str, Path, str]]:
    """Yield each model's name, file and `type`. Only one is on disk at a time."""
    from full_size import ENCODERS, write_encoder
    from models import MODELS, write_model

    for name in wanted or [*MODELS, *ENCODERS]:
        with tempfile.TemporaryDirectory() as folder:
            if shape := MODELS.get(name):
                path = write_model(Path(folder, "model.gguf"), shape, "Q4_K_M")
                yield name, path, shape.loader_type
            else:
                yield name, write_encoder(Path(folder), ENCODERS[name]), ENCODERS[name].loader_type


def _memory_row(name: str, path: Path, loader_type: str) -> list[object]:
    size = sum(each.stat().st_size for each in path.parent.iterdir())
    in_all, model = run_worker("memory", path, loader_type)
    return [name, size / 1e9, round(in_all / 1e6), round(model / 1e6), f"{model / size:.1%}"]


def _checks_row(name: str, path: Path, loader_type: str, repeats: int) -> list[object]:
    runs = []
    for repeat in range(repeats):
        order = ("checked", "unchecked") if repeat % 2 else ("unchecked", "checked")
        found = {task: run_worker(task, path, loader_type) for task in order}
        runs.append((found["unchecked"][0], *found["checked"]))
    unchecked, checked, in_checks = map(statistics.median, zip(*runs, strict=True))
    growths = sorted(after / before - 1 for before, after, _ in runs)
    spread = f"{growths[0]:+.0%} to {growths[-1]:+.0%}"
    return [name, unchecked, checked, f"{checked / unchecked - 1:+.0%}", spread, in_checks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["memory", "checks"])
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--models", nargs="+", help="from models.py and full_size.py")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--type", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return print(json.dumps(worker(args)))
    start_comfyui(args.comfyui, "cpu")
    import_folder("lazygguf", ROOT, run=False)
    if args.part == "memory":
        columns = ["", "Files, GB", "Private, MB", "Without the tokenizer, MB", "Of the files"]
        table("After a load", columns, (_memory_row(*file) for file in _files(args.models)))
    else:
        columns = [
            "",
            "Unchecked, s",
            "Checked, s",
            "Growth",
            "In single pairs",
            "In checks, s",
        ]
        files = _files(args.models or ["qwen3-4b", "t5-xxl"])
        rows = (_checks_row(*file, args.repeats) for file in files)
        table("A load and a first encode of 32 tokens, from a cold disk", columns, rows)


if __name__ == "__main__":
    main()
