"""A file's tensors as torch tensors over its read-only memory map."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..container import ORIGINAL_SHAPE_KEY, GGUFFile, TensorInfo, limits
from ..damage.checks import FileCheck, TensorCheck
from ..errors import GGUFError, brief, naming_lack_of_memory
from ..ops import GGMLTensor  # Importing `ops` also registers the tensor's operations.
from ..quant.formats import FORMATS
from ..quant.mapped import Extent, MappedFile
from ..quant.tensor import StateDict, damage_check_of, is_quantized, params_of, set_damage_check

_PLAIN_DTYPES: dict[int, torch.dtype] = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    Type.F64: torch.float64,
    Type.I8: torch.int8,
    Type.I16: torch.int16,
    Type.I32: torch.int32,
    Type.I64: torch.int64,
}


# A matrix of floats above this size is worth keeping in the map.
LARGE_BYTES = 1 << 20


def original_shape(file: GGUFFile, info: TensorInfo) -> tuple[int, ...]:
    """Return a tensor's shape from before ComfyUI-GGUF's converter reshaped it.

    That converter reshapes some tensors into whole blocks, and records the old shape.
    """
    key = ORIGINAL_SHAPE_KEY + info.name
    recorded = file.metadata.get(key)
    if recorded is None:
        return info.shape
    is_integers = isinstance(recorded, np.ndarray) and recorded.dtype.kind in "iu"
    if is_integers and 0 < len(recorded) <= limits.DIMENSIONS:
        shape = tuple(recorded.tolist())
        if min(shape) > 0 and math.prod(shape) == math.prod(info.shape):
            return shape
    raise GGUFError(
        file.path, f"{brief(key)} is {brief(recorded)}, which does not fit {info.shape}"
    )


def _tensor(file: GGUFFile, info: TensorInfo, mapping: MappedFile, check: FileCheck) -> Tensor:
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
    set_damage_check(data, TensorCheck(check, info))
    return data.view(dtype).view(shape) if dtype else GGMLTensor.pack(data, info.qtype, shape)


def map_tensors(file: GGUFFile, refuses_damage: bool = True) -> StateDict:
    """Map every tensor under its stored name. The file stays open until the last is freed.

    A few samples are checked for damage now, and each packed weight when it is first used. The
    others are for `check_plain_tensors`.
    """
    with naming_lack_of_memory(file.path):
        maps = {path: MappedFile(path) for path in {info.path for info in file.tensors.values()}}
        checks = {path: FileCheck(file, maps[path], refuses_damage) for path in sorted(maps)}
        tensors = {
            name: _tensor(file, info, maps[info.path], checks[info.path])
            for name, info in file.tensors.items()
        }
        for check in checks.values():
            check.sample()
        return tensors


def text_metadata(metadata: Mapping[str, object]) -> dict[str, str]:
    """Return the keys that a safetensors file could have too, for ComfyUI's detection."""
    return {key: value for key, value in metadata.items() if isinstance(value, str)}


def check_packed_tensors(weights: Iterable[Tensor]) -> None:
    """Check packed weights for damage now, for a load that will dequantize them.

    `load_state_dict` would turn the error into one of its own.
    """
    for weight in filter(is_quantized, weights):
        params_of(weight).check_all()


def check_plain_tensors(weights: StateDict, will_be_copied: bool = True) -> None:
    """Check the unquantized tensors for damage at load, since nothing tells when one is used.

    Large matrices that stay in the map are only sampled. Those of integers always do.
    """
    for weight in weights.values():
        if not is_quantized(weight) and (damage_check := damage_check_of(weight)):
            is_large_matrix = weight.ndim == 2 and weight.nbytes > LARGE_BYTES
            if is_large_matrix and not (will_be_copied and weight.is_floating_point()):
                damage_check.check_samples()
            else:
                damage_check.check_all()
