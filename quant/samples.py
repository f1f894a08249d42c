"""Random valid blocks, for self-checks, tests and benchmarks."""

from __future__ import annotations

import functools

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from ..container.types import BLOCK_SIZES, QuantType
from .backends import torch_ops
from .formats import FORMATS, Format

_SPREAD = 0.02
_MEASURED_BLOCKS = 128


def _random_blocks(fmt: Format, count: int, largest_scale: float, seed: int) -> np.ndarray:
    """Return [count, bytes] of random bytes, with scales that lie within a bound."""
    assert fmt.struct is not None
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 256, (count, fmt.nbytes), np.uint8)
    blocks = data.view(fmt.struct.dtype)[:, 0]
    for name, field in fmt.struct.scales.items():
        field.store(blocks[name], rng.uniform(-largest_scale, largest_scale, blocks[name].shape))
    return data


@functools.cache
def _largest_scale(fmt: Format) -> float:
    """Measure the bound on the scales that gives a format's random weights the usual spread."""
    packed = _random_blocks(fmt, _MEASURED_BLOCKS, largest_scale=1, seed=0)
    weights = np.empty((_MEASURED_BLOCKS, fmt.size), np.float32)
    torch_ops.dequantize(torch.from_numpy(packed), fmt, torch.from_numpy(weights))
    return _SPREAD / float(weights.std(dtype=np.float64))


def random_rows(qtype: QuantType, rows: int, width: int, seed: int = 0) -> np.ndarray:
    """Return [rows, bytes] that dequantize to finite weights with a spread of roughly 0.02."""
    size, nbytes = BLOCK_SIZES[qtype]
    if size == 1:
        rng = np.random.default_rng(seed)
        values = rng.standard_normal((rows, width), np.float32) * np.float32(_SPREAD)
        if qtype == Type.BF16:
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return values.astype(np.float16 if qtype == Type.F16 else np.float32).view(np.uint8)
    fmt = FORMATS[qtype]
    data = _random_blocks(fmt, rows * width // size, _largest_scale(fmt), seed)
    return data.reshape(rows, width // size * nbytes)
