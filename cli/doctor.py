"""`lazygguf doctor`: which kernel runs each quant type here, and whether it is right."""

from __future__ import annotations

import argparse
import platform

import gguf
import torch

from ..quant import dispatch
from ..quant.backends import selection
from ..quant.backends.interface import FLOATS
from ..quant.formats import FORMATS, Format
from ..quant.samples import random_rows
from .common import default_device, device_named


def _agrees(fmt: Format, device: torch.device) -> bool:
    """Decoding must equal gguf-py's on the CPU, and products for few and many tokens be close."""
    packed = random_rows(fmt.qtype, 37, 768, seed=1)
    expected = torch.from_numpy(gguf.dequantize(packed, fmt.qtype))
    on_device = torch.from_numpy(packed).to(device)
    if not torch.equal(dispatch.decode(on_device, fmt.qtype, torch.float32).cpu(), expected):
        return False
    for tokens in (1, 20, 600):
        x = torch.randn(tokens, 768, generator=torch.Generator().manual_seed(0))
        product = x @ expected.T
        found = dispatch.linear(x.to(device), on_device, fmt.qtype).cpu()
        if not (found - product).norm() <= 1e-5 * product.norm():
            return False
    return True


def _row(*cells: str) -> str:
    widths = (7, 7, 7, 8, 15, 0)
    return "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()


def run(args: argparse.Namespace) -> int:
    device = device_named(args.device or default_device())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(
        f"Device: {device} ({name}), torch {torch.__version__}, "
        f"{torch.get_num_threads()} CPU threads\n"
    )
    print(_row("Type", "float32", "float16", "bfloat16", "Agrees with CPU", "Passed over"))
    last_resort, failures = selection.backends_for(device)[-1], 0
    for fmt in FORMATS.values():
        choices = [selection.choose(device, fmt, dtype) for dtype in FLOATS]
        # A CPU multiplies in float32, so its reasons for the narrow types would only confuse.
        reasons = dict(choices[0].passed_over)
        if device.type != "cpu":
            for choice, dtype in zip(choices, FLOATS, strict=True):
                reasons = choice.passed_over | reasons
                if fault := selection.fault_of(last_resort, device, fmt, dtype):
                    reasons.setdefault(last_resort.name, fault)
        agrees = _agrees(fmt, device)
        failures += not agrees or any(choice.name == "cpu" for choice in choices)
        why = "; ".join(f"{backend}: {reason}" for backend, reason in reasons.items())
        print(_row(fmt.name, *(choice.name for choice in choices), "yes" if agrees else "NO", why))
    if failures:
        print(f"\n{failures} types are wrong on this device. Update torch, or use the CPU.")
    return int(failures > 0)
