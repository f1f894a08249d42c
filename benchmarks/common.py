"""Loading the contenders, timing them in turn, and printing tables."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def import_folder(name: str, folder: Path, run: bool = True) -> ModuleType:
    """Import a node pack as a package. Without `run`, its modules need no ComfyUI."""
    spec = importlib.util.spec_from_file_location(name, Path(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if run:
        spec.loader.exec_module(module)
    return module


def start_comfyui(folder: Path, device: str) -> None:
    sys.path.insert(0, str(folder))
    from comfy.cli_args import args

    args.cpu = device == "cpu"


def backends_on(device: Any) -> dict[str, Any]:
    """Return the backends that work on a torch device, by name and best first."""
    import torch
    from gguf import GGMLQuantizationType as Type

    from lazygguf.cli.devices import device_named
    from lazygguf.quant.backends import selection
    from lazygguf.quant.backends.interface import NotInstalled
    from lazygguf.quant.formats import FORMATS

    device, working = device_named(device), {}
    for backend in selection.backends_for(device):
        with contextlib.suppress(NotInstalled):
            if not selection.check_backend(backend, device, FORMATS[Type.Q4_K], torch.float32):
                working[backend.name] = backend
    return working


def forcing(backend: Any, function: Callable[[], object]) -> Callable[[], Any]:
    """Return the function, held to one backend for the types that it computes in."""
    from lazygguf.quant import dispatch
    from lazygguf.quant.backends import selection

    choice = selection.Choice(backend.name, backend.load(), {})

    def choose(device: Any, fmt: Any, dtype: Any) -> Any:
        fits = device.type == backend.device_type and dtype in backend.dtypes
        return choice if fits else selection.choose(device, fmt, dtype)

    def forced() -> object:
        dispatch.choose = choose
        try:
            return function()
        finally:
            dispatch.choose = selection.choose

    return forced


def race(
    contenders: dict[str, Callable[[], object]], repeats: int, device: str = "cpu", calls: int = 0
) -> dict[str, float]:
    """Median seconds. Contenders take turns, after one untimed round."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    # A GPU finishes one small call too soon to time, and only when asked.
    calls = calls or (1 if device == "cpu" else 20)
    wait = sys.modules["torch"].get_device_module(device.partition(":")[0]).synchronize
    for _ in range(repeats + 1):
        for name, function in contenders.items():
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            wait()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def memory(field: str) -> int:
    """Read one of Linux's memory counts for this process, in bytes. Elsewhere it is 0."""
    status = Path("/proc/self/status")
    found = status.exists() and re.search(rf"{field}:\s+(\d+)", status.read_text())
    return int(found[1]) * 1024 if found else 0


def find_comfyui() -> Path | None:
    """Return the ComfyUI that holds this pack, or else `~/comfy/ComfyUI`."""
    places = (ROOT.parent.parent, Path.home() / "comfy/ComfyUI")
    return next((place for place in places if (place / "comfy/sd.py").is_file()), None)


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row as soon as it is measured."""
    print(f"\n{title} ({os.cpu_count()} cores)\n")
    print(f"| {' | '.join(columns)} |\n|---{'|--:' * (len(columns) - 1)}|")
    for row in rows:
        cells = (
            figure(cell) if cell is None or isinstance(cell, float) else str(cell) for cell in row
        )
        print(f"| {' | '.join(cells)} |", flush=True)
