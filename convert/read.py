"""A file's tensors as torch tensors over its read-only memory map."""

from __future__ import annotations

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..container import GGUFFile, TensorInfo
from ..errors import GGUFError, brief, naming_lack_of_memory
from ..ops import GGMLTensor  # Importing `ops` also registers the tensor's operations.
from ..quant.formats import FORMATS
from ..quant.mapped import Extent, MappedFile
from ..quant.tensor import StateDict
from .diffusion import original_shape

_PLAIN_DTYPES = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    Type.F64: torch.float64,
    Type.I8: torch.int8,
    Type.I16: torch.int16,
    Type.I32: torch.int32,
    Type.I64: torch.int64,
}


def _tensor(file: GGUFFile, info: TensorInfo, mapping: MappedFile) -> Tensor:
    shape, dtype = original_shape(file, info), _PLAIN_DTYPES.get(info.qtype)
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
    # A file may align its tensors less than torch needs for their dtype, or for float16 scales.
    if info.offset % (dtype.itemsize if dtype else 2):
        data = data.clone()
    return data.view(dtype).view(shape) if dtype else GGMLTensor.pack(data, info.qtype, shape)


def map_tensors(file: GGUFFile) -> StateDict:
    """Every tensor under its stored name. The file stays open until the last of them is freed."""
    with naming_lack_of_memory(file.path):
        maps = {path: MappedFile(path) for path in {info.path for info in file.tensors.values()}}
        return {name: _tensor(file, info, maps[info.path]) for name, info in file.tensors.items()}
