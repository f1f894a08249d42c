"""Keeps shifts of uint8 off Intel's GPUs, where ComfyUI's issue 14515 says that they crash.

A crash ends the process, so no self-check could find it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE_TYPES = ("xpu",)


class _ShiftsInInt32(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (Tensor.__lshift__, Tensor.__rshift__) and args[0].dtype == torch.uint8:
            return func(args[0].int(), args[1]).to(torch.uint8)
        return func(*args, **kwargs or {})


def safe_byte_shifts(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Return a context in which `<<` and `>>` on bytes go through int32, if the device needs it."""
    return _ShiftsInInt32() if device.type in DEVICE_TYPES else contextlib.nullcontext()
