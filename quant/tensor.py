"""GGMLTensor: packed GGUF bytes that stand in for a float tensor.

It is one of comfy-kitchen's quantized tensors, which is what lets ComfyUI stream, pin and size it
by its packed bytes. ComfyUI rebuilds a streamed weight as the base class, `QuantizedTensor`, so
other modules use the functions here and not methods. Only this module touches the private fields.

`dequant.py` registers how these tensors are dequantized, and `ops.py` their operations.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from comfy_kitchen.tensor.base import BaseLayoutParams, QuantizedTensor
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from . import mapped
from .backends.torch_ops import HALF_DTYPES
from .formats import FORMATS

# The name of our layout in comfy-kitchen's registry.
LAYOUT = "LazyGGUFLayout"

StateDict = dict[str, Tensor]

aten = torch.ops.aten

_SPELLINGS_OF_TO = (aten.to.device, aten.to.dtype_layout, aten._to_copy.default)


@dataclasses.dataclass(frozen=True)
class GGMLParams(BaseLayoutParams):
    """How to get from the bytes to the weight, in this order.

    qtype: the GGML type's number.
    factor: multiplies every value. NVFP4 has such a scale for the whole tensor.
    column_groups: `(a, b)` if the columns are stored as [b, a, n] and meant as [a, b, n].
    patches: applies LoRAs and ComfyUI's other patches to the dequantized weight.

    The base class adds `orig_shape` and `orig_dtype`, which are those of the weight.
    """

    qtype: int
    factor: float = 1.0
    column_groups: tuple[int, int] | None = None
    patches: Callable[[Tensor], Tensor] | None = None

    def _tensor_fields(self) -> list[str]:
        """The base class would move a `scale` tensor with the bytes. Our scales are inside them."""
        return []


def is_quantized(tensor: object) -> bool:
    """Whether `tensor` holds packed GGUF blocks. ComfyUI's own quantized formats do not count."""
    return isinstance(tensor, QuantizedTensor) and tensor._layout_cls == LAYOUT


def packed_bytes(weight: Tensor) -> Tensor:
    """The uint8 [rows, bytes per row] inside a packed weight."""
    return cast(QuantizedTensor, weight)._qdata


def params_of(weight: Tensor) -> GGMLParams:
    return cast(QuantizedTensor, weight)._params


def with_params(weight: Tensor, data: Tensor | None = None, **changes: object) -> GGMLTensor:
    """A packed weight over the same bytes, or over `data`, with some parameters changed."""
    params = dataclasses.replace(params_of(weight), **cast(dict[str, Any], changes))
    return GGMLTensor(packed_bytes(weight) if data is None else data, LAYOUT, params)


def has_plain_rows(weight: Tensor) -> bool:
    """Whether the weight is packed, and each row of its bytes is one finished row of values."""
    if not is_quantized(weight) or params_of(weight).patches is not None:
        return False
    return packed_bytes(weight).shape[0] == math.prod(weight.shape[:-1])


def refuse_saving() -> NoReturn:
    raise RuntimeError(
        "Weights loaded from GGUF are packed and cannot be saved as safetensors. "
        "Load the model from a safetensors file to save or export it."
    )


class GGMLTensor(QuantizedTensor):
    """`shape` and `dtype` are those of the weight; `nbytes` is the packed size.

    The dtype is only a label: it says what an operation without a packed form gives.
    """

    @classmethod
    def pack(
        cls, data: Tensor, qtype: int, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> GGMLTensor:
        """Wrap the bytes of a `shape` tensor without copying them."""
        fmt = FORMATS[qtype]
        # Some converters flatten a weight whose rows are not whole blocks.
        width = shape[-1] if shape[-1] % fmt.size == 0 else fmt.size
        qdata = data.reshape(math.prod(shape) // width, width // fmt.size * fmt.nbytes)
        return cls(qdata, LAYOUT, GGMLParams(None, dtype, tuple(shape), int(qtype)))

    @property
    def tensor_type(self) -> Type:
        return Type(self._params.qtype)

    @property
    def tensor_shape(self) -> torch.Size:
        return self.shape

    def _copy_with(
        self,
        qdata: Tensor | None = None,
        params: GGMLParams | None = None,
        clone_params: bool = True,
    ) -> GGMLTensor:
        qdata = self._qdata if qdata is None else qdata
        return type(self)(qdata, LAYOUT, self._params.clone() if params is None else params)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> GGMLTensor:
        return GGMLTensor(inner["_qdata"], LAYOUT, GGMLParams(**context["non_tensor_fields"]))

    def data_ptr(self) -> int:
        """Only a layer's parameter has one, by which ComfyUI's `unpin_memory` finds it.

        safetensors would read the dense size from the address of a state-dict entry.
        """
        if not isinstance(self, torch.nn.Parameter):
            refuse_saving()
        return self._qdata.data_ptr()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.clone()
        return torch.nn.Parameter(copy, False) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self) -> str:
        return (
            f"GGMLTensor({self.tensor_type.name}, {tuple(self.shape)}, {self.dtype}, {self.device})"
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.copy_.default and is_quantized(args[1]):
            target, source = args[:2]
            if not isinstance(target, QuantizedTensor):
                return target.copy_(with_params(source, orig_dtype=torch.float32).dequantize())
            if target._qdata is source._qdata:
                return target
            mapped.give_own_memory(target._qdata)
            mapped.record_source(target._qdata, None)
        elif func in _SPELLINGS_OF_TO:
            return cls._to(func, types, args, kwargs or {})
        elif func is aten.detach.default:
            # torch wants a view to be in the same inference mode as its base.
            with torch.inference_mode(args[0].is_inference()):
                return args[0]._copy_with()
        elif _writes_to_first_argument(func) and is_quantized(args[0]):
            raise RuntimeError(f"{func} cannot change a packed GGUF weight in place.")
        return super().__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def _to(cls, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """A weight that leaves a GPU goes back to its file's map, which takes no time or RAM."""
        weight, given = args[0], (*args[1:], *kwargs.values())
        device = next((arg for arg in given if isinstance(arg, torch.device)), weight.device)
        extent = mapped.extent_of(weight._qdata) if device != weight.device else None
        if extent and device.type == "cpu":
            dtype = next((arg for arg in given if isinstance(arg, torch.dtype)), weight.dtype)
            return with_params(weight, extent.tensor_like(weight._qdata), orig_dtype=dtype)
        if func is aten.to.device:  # The base class would dequantize for this spelling.
            func = aten.to.dtype_layout
        moved = super().__torch_dispatch__(func, types, args, kwargs)
        if extent:
            mapped.record_source(moved._qdata, extent)
        return moved


def _writes_to_first_argument(func: torch._ops.OpOverload) -> bool:
    alias = func._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def pack_halves(tensor: Tensor) -> Tensor:
    """Treat an F16 or BF16 matrix as packed too. Any other tensor is returned as it is.

    The matrix is then widened a tile at a time, and no LoRA is merged into it.
    """
    if is_quantized(tensor) or tensor.ndim < 2 or not tensor.numel():
        return tensor
    for qtype, dtype in HALF_DTYPES.items():
        if tensor.dtype == dtype:
            data = tensor.contiguous().view(torch.uint8)
            return GGMLTensor.pack(data, qtype, tensor.shape, dtype)
    return tensor
