"""GGMLTensor: packed GGUF bytes that stand in for a float tensor.

It is one of comfy-kitchen's quantized tensors, which is what lets ComfyUI stream, pin and size it
by its packed bytes. ComfyUI rebuilds streamed weights as the base class, so all behaviour belongs
to the layout, and `is_quantized` looks at the layout rather than the class.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from comfy_kitchen.tensor.base import (
    BaseLayoutParams,
    QuantizedLayout,
    QuantizedTensor,
    register_layout_class,
)
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from . import dispatch, mapped
from .backends.torch_ops import HALF_DTYPES
from .formats import FORMATS

LAYOUT = "LazyGGUFLayout"

aten = torch.ops.aten

_SPELLINGS_OF_TO = (aten.to.device, aten.to.dtype_layout, aten._to_copy.default)


@dataclasses.dataclass(frozen=True)
class Params(BaseLayoutParams):
    """How to get from the bytes to the weight, in this order.

    qtype: the GGML type's number.
    factor: multiplies every value (NVFP4's scale for the whole tensor).
    column_groups: `(a, b)` if the columns are stored as [b, a, n] and meant as [a, b, n].
    patches: patches the dequantized weight (a LoRA).
    """

    qtype: int
    factor: float = 1.0
    column_groups: tuple[int, int] | None = None
    patches: Callable[[Tensor], Tensor] | None = None

    def _tensor_fields(self) -> list[str]:
        return []


def _refuse_saving() -> NoReturn:
    raise RuntimeError(
        "Weights loaded from GGUF are packed and cannot be saved as safetensors. "
        "Load the model from a safetensors file to save or export it."
    )


def swap_column_groups(x: Tensor, a: int, b: int) -> Tensor:
    """View the last axis as [a, b, n] and exchange the first two."""
    return x.unflatten(-1, (a, b, -1)).transpose(-3, -2).flatten(-3)


def dequantize_rows(qdata: Tensor, params: Params, dtype: torch.dtype) -> Tensor:
    """Any of a tensor's rows, before its patches."""
    if params.factor == 1:
        dense = dispatch.dequantize(qdata, params.qtype, dtype)
    else:
        dense = (
            dispatch.dequantize(qdata, params.qtype, torch.float32).mul_(params.factor).to(dtype)
        )
    if params.column_groups:
        dense = swap_column_groups(dense, *reversed(params.column_groups))
    return dense


class GGMLLayout(QuantizedLayout):
    Params = Params

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        dense = dequantize_rows(qdata, params, params.orig_dtype).view(params.orig_shape)
        return dense if params.patches is None else params.patches(dense)

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor, ...]:
        return (qtensor._qdata,)

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> NoReturn:
        raise RuntimeError("GGUF weights are never requantized: that would round a LoRA away.")

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> NoReturn:
        _refuse_saving()


register_layout_class(LAYOUT, GGMLLayout)


def is_quantized(tensor: object) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor._layout_cls == LAYOUT


def packed_bytes(weight: Any) -> Tensor:
    """The uint8 [rows, bytes per row] inside a packed weight."""
    return weight._qdata


class GGMLTensor(QuantizedTensor):
    """`shape` and `dtype` are those of the weight; `nbytes` is the packed size.

    The dtype is only a label: it says what an operation without a packed form dequantizes to.
    `_qdata` is uint8 [rows, bytes per row].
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
        return cls(qdata, LAYOUT, Params(None, dtype, tuple(shape), int(qtype)))

    @property
    def tensor_type(self) -> Type:
        return Type(self._params.qtype)

    @property
    def tensor_shape(self) -> torch.Size:
        return self.shape

    def _copy_with(
        self, qdata: Tensor | None = None, params: Any = None, clone_params: bool = True
    ) -> GGMLTensor:
        qdata = self._qdata if qdata is None else qdata
        return type(self)(qdata, LAYOUT, self._params.clone() if params is None else params)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> GGMLTensor:
        return GGMLTensor(inner["_qdata"], LAYOUT, Params(**context["non_tensor_fields"]))

    def data_ptr(self) -> int:
        """Only a layer's parameter has one, by which the host unpins it.

        safetensors would read the dense size from the address of a state-dict entry.
        """
        if not isinstance(self, torch.nn.Parameter):
            _refuse_saving()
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
        elif func is aten.detach.default:  # torch wants a view in the same mode as its base.
            with torch.inference_mode(args[0].is_inference()):
                return args[0]._copy_with()
        elif getattr(func._schema.arguments[0].alias_info, "is_write", False) and is_quantized(
            args[0]
        ):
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


def with_params(tensor: Any, qdata: Tensor | None = None, **changes: Any) -> GGMLTensor:
    """A packed tensor over the same bytes, or over `qdata`, with some parameters changed."""
    params = dataclasses.replace(tensor._params, **changes)
    return GGMLTensor(tensor._qdata if qdata is None else qdata, LAYOUT, params)


def pack_halves(tensor: Tensor) -> Tensor:
    """Give a 16-bit matrix the packed path too: widened a tile at a time, never merged into."""
    for qtype, dtype in HALF_DTYPES.items():
        if (
            tensor.dtype == dtype
            and tensor.ndim > 1
            and tensor.numel()
            and not is_quantized(tensor)
        ):
            return GGMLTensor.pack(
                tensor.contiguous().view(torch.uint8), qtype, tensor.shape, dtype
            )
    return tensor
