"""What the commands that compute share: their device, and how they write files."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ..errors import GGUFError, brief


def default_device() -> str:
    """The GPU if there is one."""
    present = {
        "cuda": torch.cuda.is_available(),
        "xpu": torch.xpu.is_available(),
        "mps": torch.backends.mps.is_available(),
    }
    return next((name for name, there in present.items() if there), "cpu")


def device_named(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # Each kind of device has its own.
        raise GGUFError(
            name, f"torch cannot use this device ({brief(error)})", "Try --device cpu."
        ) from error


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Path]:
    """A temporary path that becomes `path` only if the block completes."""
    target = Path(path)
    if target.is_dir() or not target.parent.is_dir():
        raise GGUFError(path, "this is not a file name in an existing folder", "Choose another -o.")
    with tempfile.TemporaryDirectory(prefix=".lazygguf-", dir=target.parent) as folder:
        yield Path(folder, "partial")
        os.replace(Path(folder, "partial"), target)
