"""The `--device` argument."""

from __future__ import annotations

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
