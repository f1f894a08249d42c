"""Chooses the best backend that has agreed with the CPU on that device, for that format."""

from __future__ import annotations

import importlib.util
import logging
import os
import platform
import sys
from typing import NamedTuple

import torch

from ...errors import SAID_ONCE, brief, is_out_of_memory
from ..formats import Format
from ..once import Once
from . import ranking, self_check, torch_ops, via_cpu
from .interface import Backend, Kernels, NotInstalled

logger = logging.getLogger("lazygguf")

# A backend's name in this environment variable turns the other compiled backends off.
ONLY = "LAZYGGUF_KERNELS"

_warned: set[tuple[str, torch.device]] = set()


class Choice(NamedTuple):
    name: str
    kernels: Kernels
    # Why each better backend was not taken, by its name.
    passed_over: dict[str, str]


def failure_text(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"could not be built or run ({type(error).__name__}: {brief(first_line)})"


def check_backend(
    backend: Backend, device: torch.device, fmt: Format, dtype: torch.dtype
) -> str | None:
    """Build and check a backend, and return its fault. Raises `NotInstalled` if it is absent."""
    try:
        wrong = self_check.find_mismatch(backend.load(), device, fmt, dtype)
    except Exception as error:  # Compilers and drivers fail in many types of their own.
        # A lack of memory says nothing about the backend, so it must not be remembered.
        if isinstance(error, NotInstalled) or is_out_of_memory(error):
            raise
        logger.debug("lazygguf: %s failed for %s", backend.name, fmt.name, exc_info=True)
        return f"it {failure_text(error)}"
    return wrong and f"its {fmt.name} {wrong} differ from the CPU's"


def backends_for(device: torch.device) -> list[Backend]:
    """Return the device's backends, the best first and torch last."""
    compiled = [backend for backend in ranking.BACKENDS if backend.device_type == device.type]
    return [*compiled, Backend("torch", device.type, lambda: torch_ops)]


def _warn_once(faults: dict[str, str], device: torch.device, instead: str) -> None:
    for name, fault in faults.items():
        if (name, device) not in _warned:
            _warned.add((name, device))
            logger.warning(
                "lazygguf: using %s in place of the %s kernel on %s: %s",
                *(instead, name, device, fault),
                extra=SAID_ONCE,
            )


@Once
def choose(device: torch.device, fmt: Format, dtype: torch.dtype) -> Choice:
    """Return the best backend that passes its self-check for this device, format and dtype."""
    *compiled, last_resort = backends_for(device)
    only = os.environ.get(ONLY)
    restricted = only in [backend.name for backend in (*ranking.BACKENDS, last_resort)]
    passed_over: dict[str, str] = {}
    faults: dict[str, str] = {}

    def works(backend: Backend) -> bool:
        try:
            fault = check_backend(backend, device, fmt, dtype)
        except NotInstalled as absent:
            passed_over[backend.name] = str(absent)
            return False
        if fault:
            passed_over[backend.name] = faults[backend.name] = fault
        return not fault

    def chosen(name: str, kernels: Kernels) -> Choice:
        _warn_once(faults, device, name)
        return Choice(name, kernels, passed_over)

    for backend in compiled:
        if restricted and backend.name != only:
            passed_over[backend.name] = f"{ONLY}={only} is set"
        elif dtype not in backend.dtypes:
            passed_over[backend.name] = f"it does not compute in {dtype}"
        elif works(backend):
            return chosen(backend.name, backend.load())
    # On the CPU torch is the reference, and the meta device has no values to check.
    if device.type in ("cpu", "meta") or works(last_resort):
        return chosen("torch", torch_ops)
    return chosen("cpu", via_cpu)


def suggest_llvmlite(device: torch.device) -> None:
    """Warn once if an encoder is to run on a CPU on which llvmlite would make it faster."""
    if device.type != "cpu" or ONLY in os.environ or importlib.util.find_spec("llvmlite"):
        return
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    would_work = is_arm or torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if would_work and ("llvm", device) not in _warned:
        _warned.add(("llvm", device))
        logger.warning(
            "lazygguf: this encoder runs on the CPU, where llvmlite would make it faster. To "
            "install it, run this and then start again: %s -m pip install llvmlite",
            sys.executable,
            extra=SAID_ONCE,
        )
