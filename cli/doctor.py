"""`lazygguf doctor`: which kernel runs each quant type here, and whether it is right."""

from __future__ import annotations

import argparse
import platform

import gguf
import torch

from ..quant import dispatch
from ..quant.backends import selection
from ..quant.backends.interface import FLOAT_DTYPES
from ..quant.formats import FORMATS, Format
from ..quant.samples import random_rows
from .common import default_device, device_named


def _matches_gguf_py(fmt: Format, device: torch.device) -> bool:
    """Weights must equal gguf-py's, and matmuls with few and with many tokens must be close."""
    packed = random_rows(fmt.qtype, 37, 768, seed=1)
    weight = torch.from_numpy(gguf.dequantize(packed, fmt.qtype))
    on_device = torch.from_numpy(packed).to(device)
    if not torch.equal(dispatch.dequantize(on_device, fmt.qtype, torch.float32).cpu(), weight):
        return False
    for tokens in (1, 20, 600):
        x = torch.randn(tokens, 768, generator=torch.Generator().manual_seed(0))
        expected = x @ weight.T
        found = dispatch.linear(x.to(device), on_device, fmt.qtype).cpu()
        if not (found - expected).norm() <= 1e-5 * expected.norm():
            return False
    return True


def _why(
    choices: dict[torch.dtype, selection.Choice], fmt: Format, device: torch.device
) -> list[str]:
    """Where a narrow dtype runs on another backend than float32, and what was passed over."""
    main, last_resort = choices[torch.float32], selection.backends_for(device)[-1]
    lines = []
    passed_over: dict[str, str] = {}
    for dtype, choice in choices.items():
        if choice.name != main.name:
            lines.append(f"{dtype} runs on {choice.name}")
        passed_over |= choice.passed_over
        # A faulty torch backend matters even behind a better one, which may fail later.
        if device.type != "cpu" and (
            fault := selection.check_backend(last_resort, device, fmt, dtype)
        ):
            passed_over.setdefault(last_resort.name, fault)
    return lines + [f"{backend}: {reason}" for backend, reason in passed_over.items()]


def _print_row(qtype: str, decode: str, fused: str, agrees: str, why: str) -> None:
    print(f"{qtype:<8} {decode:<7} {fused:<7} {agrees:<16} {why}")


def run(args: argparse.Namespace) -> int:
    device = device_named(args.device or default_device())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(
        f"Device: {device} ({name}), torch {torch.__version__}, "
        f"{torch.get_num_threads()} CPU threads\n"
    )
    _print_row("Type", "Decode", "Fused", "Agrees with CPU", "Why")
    # A CPU multiplies in float32 whatever the model's dtype is.
    dtypes = (torch.float32,) if device.type == "cpu" else FLOAT_DTYPES
    failures = 0
    for fmt in FORMATS.values():
        choices = {dtype: selection.choose(device, fmt, dtype) for dtype in dtypes}
        main, agrees = choices[torch.float32], _matches_gguf_py(fmt, device)
        if not agrees or any(choice.name == "cpu" for choice in choices.values()):
            failures += 1
        fused = main.name if main.kernels.FUSED_TOKENS else "none"
        why = "; ".join(_why(choices, fmt, device)) or "passed its self-check"
        _print_row(fmt.name, main.name, fused, "yes" if agrees else "NO", why)
    if failures:
        print(f"\n{failures} types are wrong on this device. Update torch, or use the CPU.")
    return int(failures > 0)
