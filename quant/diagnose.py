"""Which backend runs a quant type on a device, and whether its results are right."""

from __future__ import annotations

from typing import NamedTuple

import gguf
import numpy as np
import torch

from . import dispatch
from .backends import selection, self_check
from .backends.interface import FLOAT_DTYPES
from .formats import Format
from .samples import random_rows


class Diagnosis(NamedTuple):
    """A row of `lazygguf doctor`.

    backend: the one that dequantizes to float32.
    fused: whether it also multiplies straight from the packed bytes.
    agrees: whether its results match gguf-py's, or torch's on the CPU for a type that it lacks.
    failed: whether they do not, or no backend of the device passed its self-check.
    notes: other dtypes' backends, and why better backends were passed over.
    """

    backend: str
    fused: bool
    agrees: bool
    failed: bool
    notes: list[str]


def diagnose(fmt: Format, device: torch.device) -> Diagnosis:
    # A CPU multiplies in float32 whatever the model's dtype is.
    dtypes = (torch.float32,) if device.type == "cpu" else FLOAT_DTYPES
    choices = {dtype: selection.choose(device, fmt, dtype) for dtype in dtypes}
    main, agrees = choices[torch.float32], _matches_reference(fmt, device)
    failed = not agrees or any(choice.name == "cpu" for choice in choices.values())
    notes = _notes(choices, fmt, device)
    return Diagnosis(main.name, bool(main.kernels.FUSED_TOKENS), agrees, failed, notes)


def _reference(packed: np.ndarray, fmt: Format) -> torch.Tensor:
    try:
        return torch.from_numpy(gguf.dequantize(packed, gguf.GGMLQuantizationType(fmt.qtype)))
    except (ValueError, NotImplementedError):  # gguf-py 0.19 has no Q2_0, and cannot read Q1_0.
        return self_check.values_of(torch.from_numpy(packed), fmt)


def _matches_reference(fmt: Format, device: torch.device) -> bool:
    """Return whether the weights are equal, and matmuls with few and many tokens are close."""
    packed = random_rows(fmt.qtype, 37, 768, seed=1)
    weight = _reference(packed, fmt)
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


def _notes(
    choices: dict[torch.dtype, selection.Choice], fmt: Format, device: torch.device
) -> list[str]:
    """Say where a 16-bit dtype runs on another backend than float32, and what was passed over."""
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
