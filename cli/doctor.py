"""`lazygguf doctor`: prints the state of each quant type's kernel, and of each ComfyUI feature."""

from __future__ import annotations

import argparse
import platform
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import GGUFError, printable
from ..quant.formats import FORMATS
from . import arguments

if TYPE_CHECKING:
    import torch

SUMMARY = "check the kernel for each quant type, and what works with this ComfyUI"


def add_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_device(parser)
    parser.add_argument(
        "--comfyui",
        metavar="FOLDER",
        help="the ComfyUI to check (default: the one around the current folder or the pack)",
    )


def _print_row(qtype: str, decode: str, fused: str, agrees: str, why: str) -> None:
    print(f"{qtype:<8} {decode:<7} {fused:<7} {agrees:<16} {why}")


def _comfyui_nearby() -> Path | None:
    from ..quantize.from_comfyui import comfyui_around_the_pack, is_comfyui

    around_here = filter(is_comfyui, (Path.cwd(), *Path.cwd().parents))
    return next(around_here, None) or comfyui_around_the_pack()


def _check_comfyui(folder: str, device: torch.device) -> bool:
    """Print each feature's state, and return whether one is refused."""
    from ..comfyui.bulk.library import start_comfyui

    start_comfyui(folder, device)
    from ..comfyui.doctor import feature_rows, is_anything_refused
    from ..comfyui.feature import both_versions

    rows = feature_rows()
    width = max(len(title) for title, _ in rows)
    print(f"\n{both_versions()}.\n")
    for title, state in rows:
        print(printable(f"{title:<{width}}  {state}"))
    return is_anything_refused()


def run(args: argparse.Namespace) -> int:
    import torch

    from ..quant.diagnose import diagnose
    from .devices import default_device, device_named

    device = device_named(args.device or default_device())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(
        f"Device: {device} ({name}), torch {torch.__version__}, "
        f"{torch.get_num_threads()} CPU threads\n"
    )
    _print_row("Type", "Decode", "Fused", "Agrees with CPU", "Why")
    failures = 0
    for fmt in FORMATS.values():
        found = diagnose(fmt, device)
        failures += found.failed
        fused = found.backend if found.fused else "none"
        why = "; ".join(found.notes) or "passed its self-check"
        _print_row(fmt.name, found.backend, fused, "yes" if found.agrees else "NO", why)
    if failures:
        print(f"\n{failures} types are wrong on this device. Update torch, or use the CPU.")
    try:
        if folder := args.comfyui or _comfyui_nearby():
            failures += _check_comfyui(str(folder), device)
    except GGUFError as refusal:
        if args.comfyui:
            raise
        print(f"\nComfyUI was not checked. {refusal}")
    return int(failures > 0)
