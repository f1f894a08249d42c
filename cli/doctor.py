"""`lazygguf doctor`: prints what `quant/diagnose.py` finds for each quant type."""

from __future__ import annotations

import argparse
import platform

from ..quant.formats import FORMATS
from . import arguments

SUMMARY = "show and check the kernel for each quant type"


def add_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_device(parser)


def _print_row(qtype: str, decode: str, fused: str, agrees: str, why: str) -> None:
    print(f"{qtype:<8} {decode:<7} {fused:<7} {agrees:<16} {why}")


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
    return int(failures > 0)
