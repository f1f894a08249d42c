"""Tries a GPU on a small weight before a whole model is quantized on it."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from ..errors import brief
from .blocks.gptq import GPTQ, quantize_with_gptq
from .blocks.low_rank import LowRankGPTQ, quantize_with_low_rank_gptq
from .blocks.packing import QUANTIZERS
from .blocks.rows import quantize_rows
from .model import CPU

logger = logging.getLogger("lazygguf")


def _error(qtype: Type, device: torch.device, with_gptq: bool) -> float:
    weight = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)) / 20
    on_device = weight.to(device)
    if with_gptq:
        gptq = GPTQ((weight.T @ weight + torch.eye(256)).to(device))
        low_rank = LowRankGPTQ(torch.ones(256), weight[:4], device)
        results = [
            quantize_with_gptq(on_device, qtype, gptq),
            quantize_with_low_rank_gptq(on_device, qtype, low_rank),
        ]
    else:
        results = [quantize_rows(on_device, qtype)]
    rounded = (torch.from_numpy(gguf.dequantize(each.cpu().numpy(), qtype)) for each in results)
    return sum((each - weight).norm().item() for each in rounded)


def working_device(
    device: torch.device, qtypes: Iterable[Type], with_gptq: bool = False
) -> torch.device:
    """Return `device` if it does as well as the CPU for these types, and else the CPU."""
    if device == CPU:
        return CPU
    try:
        if all(
            _error(qtype, device, with_gptq) < 1.01 * _error(qtype, CPU, with_gptq)
            for qtype in qtypes
            if qtype in QUANTIZERS
        ):
            return device
        why = "it gives wrong values"
    except (RuntimeError, TypeError, OverflowError) as error:
        why = brief(error)
    logger.warning("lazygguf: quantizing on the CPU in place of %s: %s.", device, why)
    return CPU
