"""A file's tensors as torch tensors over its read-only memory map."""

from __future__ import annotations

import math

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..container import GGUFFile, TensorInfo, limits
from ..errors import GGUFError, brief, naming_lack_of_memory
from ..quant.formats import FORMATS
from ..quant.mapped import Extent, MappedFile
from ..quant.tensor import GGMLTensor

_PLAIN = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    Type.F64: torch.float64,
    Type.I8: torch.int8,
    Type.I16: torch.int16,
    Type.I32: torch.int32,
    Type.I64: torch.int64,
}


def _shape(file: GGUFFile, info: TensorInfo) -> tuple[int, ...]:
    """Converters for ComfyUI reshape some tensors into whole blocks, and note the old shape."""
    key = f"comfy.gguf.orig_shape.{info.name}"
    noted = file.metadata.get(key)
    if noted is None:
        return info.shape
    if (
        isinstance(noted, np.ndarray)
        and noted.dtype.kind in "iu"
        and 0 < len(noted) <= limits.DIMENSIONS
    ):
        shape = tuple(noted.tolist())
        if min(shape) > 0 and math.prod(shape) == math.prod(info.shape):
            return shape
    raise GGUFError(file.path, f"{brief(key)} is {brief(noted)}, which does not fit {info.shape}")


def _tensor(file: GGUFFile, info: TensorInfo, mapping: MappedFile) -> Tensor:
    shape, dtype = _shape(file, info), _PLAIN.get(info.qtype)
    if dtype is None and info.qtype not in FORMATS:
        raise GGUFError(
            file.path,
            f"the tensor {brief(info.name)} has the unsupported quant type "
            f"{info.qtype.value} ({info.qtype.name})",
            "Download another quantization, such as Q4_K_M.",
        )
    if not info.nbytes:
        return torch.empty(shape, dtype=dtype)
    data = Extent(mapping, info.offset, info.nbytes).tensor()
    if info.offset % (dtype.itemsize if dtype else 2):
        data = data.clone()
    return data.view(dtype).view(shape) if dtype else GGMLTensor.pack(data, info.qtype, shape)


def map_weights(file: GGUFFile) -> dict[str, Tensor]:
    """Every tensor under its stored name. The file stays open until the last of them is freed."""
    with naming_lack_of_memory(file.path):
        maps = {path: MappedFile(path) for path in {info.path for info in file.tensors.values()}}
        return {name: _tensor(file, info, maps[info.path]) for name, info in file.tensors.items()}
