"""The `--device` argument."""

from __future__ import annotations

import torch

from ..errors import GGUFError, brief


def default_device() -> str:
    """Return the name of the GPU if there is one, or else "cpu"."""
    present = {
        "cuda": torch.cuda.is_available(),
        "xpu": torch.xpu.is_available(),
        "mps": torch.backends.mps.is_available(),
    }
    return next((name for name, there in present.items() if there), "cpu")


def device_named(name: str) -> torch.device:
    """Return the torch device of this name, or refuse one that torch cannot use."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # The type depends on the device.
        raise GGUFError(
            name, f"torch cannot use this device ({brief(error)})", "Try --device cpu."
        ) from error
