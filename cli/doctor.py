"""`lazygguf doctor`: which kernel runs each quant type here, and whether it is right."""

from __future__ import annotations

import argparse
import platform

import gguf
import torch

from ..quant import dispatch
from ..quant.backends.selection import choose
from ..quant.formats import FORMATS, Format
from ..quant.samples import random_rows
from .common import device_named


def _default_device() -> str:
    present = {
        "cuda": torch.cuda.is_available(),
        "xpu": torch.xpu.is_available(),
        "mps": torch.backends.mps.is_available(),
    }
    return next((name for name, there in present.items() if there), "cpu")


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
        if (
            not (dispatch.linear(x.to(device), on_device, fmt.qtype).cpu() - product).norm()
            <= 1e-5 * product.norm()
        ):
            return False
    return True


def run(args: argparse.Namespace) -> int:
    device = device_named(args.device or _default_device())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(
        f"Device: {device} ({name}), torch {torch.__version__}, "
        f"{torch.get_num_threads()} CPU threads\n"
    )
    print(f"{'Type':<9}{'Decode':<8}{'Fused':<8}{'Agrees with CPU':<17}Why")
    failures = 0
    for fmt in FORMATS.values():
        decode, fused = (
            choose(device, fmt, "decode", torch.float32),
            choose(device, fmt, "matmul", torch.float32),
        )
        agrees = _agrees(fmt, device)
        failures += not agrees
        why = "; ".join(dict.fromkeys((decode.reason, fused.reason)))
        print(
            f"{fmt.name:<9}{decode.name:<8}{fused.name if fused.backend else 'none':<8}"
            f"{'yes' if agrees else 'NO':<17}{why}"
        )
    if failures:
        print(
            f"\n{failures} types are wrong on this device. Try LAZYGGUF_KERNELS=torch, or the CPU."
        )
    return int(failures > 0)
