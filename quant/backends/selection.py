"""Chooses a backend, and trusts it only after it has agreed with torch on that device."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
from functools import cache
from types import ModuleType
from typing import Literal, NamedTuple

import torch

from ..formats import Format
from ..samples import random_rows
from . import torch_ops

logger = logging.getLogger("lazygguf")

Operation = Literal["decode", "matmul"]

# By device type (ROCm calls itself cuda too): the backend's name, its module, what it needs.
BACKENDS = {
    "cpu": ("native", "llvm_kernels", "llvmlite"),
    "cuda": ("triton", "triton_kernels", "triton"),
}


class Choice(NamedTuple):
    name: str
    reason: str
    backend: ModuleType | None = None


def agrees(
    backend: ModuleType, device: torch.device, fmt: Format, operation: Operation, dtype: torch.dtype
) -> bool:
    """Run a kernel on a few blocks and compare it with torch's decoder on the CPU."""
    rows, width = 7, 512
    packed = torch.from_numpy(random_rows(fmt.qtype, rows, width))
    expected = torch.empty(rows, width, dtype=torch.float32, device="cpu")
    torch_ops.decode(packed, fmt, expected)
    packed = packed.to(device)
    if operation == "decode":
        found = torch.zeros(rows, width, dtype=dtype, device=device)
        backend.decode(packed, fmt, found)
        return torch.equal(found.cpu(), expected.to(dtype))
    for tokens in (1, min(backend.FUSED_TOKENS, 19)):
        x = torch.arange(tokens * width, device="cpu").view(tokens, width).sin().to(dtype)
        found, product = (
            backend.matmul(x.to(device), packed, fmt).cpu(),
            x.double() @ expected.double().T,
        )
        if not (found - product).norm() <= max(1e-5, torch.finfo(dtype).eps) * product.norm():
            return False
    return True


@cache
def _warn(name: str, device: torch.device, reason: str) -> None:
    logger.warning(
        "lazygguf: using torch in place of the %s kernel on %s: %s", name, device, reason
    )


@cache
def choose(device: torch.device, fmt: Format, operation: Operation, dtype: torch.dtype) -> Choice:
    if os.environ.get("LAZYGGUF_KERNELS") == "torch":
        return Choice("torch", "LAZYGGUF_KERNELS=torch is set")
    if device.type not in BACKENDS:
        return Choice("torch", f"no other kernel runs on {device.type}")
    name, module, requirement = BACKENDS[device.type]
    if importlib.util.find_spec(requirement) is None:
        return Choice("torch", f"{requirement} is not installed")
    try:
        backend = importlib.import_module(f".{module}", __package__)
        if dtype not in backend.DTYPES:
            return Choice("torch", f"the {name} kernel does not compute in {dtype}")
        if agrees(backend, device, fmt, operation, dtype):
            return Choice(name, "passed its self-check", backend)
        reason = f"its {fmt.name} results differ from torch's"
    except torch.OutOfMemoryError:  # Says nothing about the kernel, so it is not remembered.
        raise
    except Exception as error:  # Compilers and drivers fail in many types of their own.
        logger.debug("lazygguf: %s failed to build for %s", name, fmt.name, exc_info=True)
        reason = (
            f"it failed to build ({type(error).__name__}: {str(error).partition(chr(10))[0][:80]})"
        )
    _warn(name, device, reason)
    return Choice("torch", f"{name} was tried, but {reason}")
