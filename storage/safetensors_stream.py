"""The bytes of a safetensors file, for a writer that streams them.

The library wants every tensor in memory at once, and writes through a temporary file of its own,
which nothing would remove after a kill.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping

import torch
from torch import Tensor

# By their names in safetensors files. ggml has the same names for those that it has.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# The library reads no longer header.
HEADER_BYTES = 100_000_000


def plan_safetensors(
    tensors: Mapping[str, tuple[tuple[int, ...], torch.dtype]], metadata: Mapping[str, str]
) -> tuple[bytes, list[str], int]:
    """Return a file's header, the order in which its tensors must follow, and its size."""
    # With the widest first, each tensor is aligned for its type.
    order = sorted(tensors, key=lambda key: -tensors[key][1].itemsize)
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for key in order:
        shape, dtype = tensors[key]
        end = offset + math.prod(shape) * dtype.itemsize
        entries[key] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, order, len(header) + offset


def bytes_of(values: Tensor) -> memoryview:
    return values.contiguous().flatten().view(torch.uint8).numpy().data
