"""GGMLTensor: packed GGUF bytes that stand in for a float tensor.

It is one of comfy-kitchen's quantized tensors, which is what lets ComfyUI stream, pin and size it
by its packed bytes. ComfyUI rebuilds a streamed weight as the base class, `QuantizedTensor`, so
other modules use the functions here and not methods. Only this module touches the private fields.

`dequant.py` registers how these tensors are dequantized, and `ops.py` their operations.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from comfy_kitchen.tensor.base import QuantizedTensor
from torch import Tensor
from torch.nn import Parameter, functional

from ..container.types import QuantType, quant_type
from . import mapped
from .backends.torch_ops import PLAIN_DTYPES
from .dispatch import is_traced
from .formats import PACKABLE
from .params import DamageCheck, GGMLParams

# The name of our layout in comfy-kitchen's registry.
LAYOUT = "LazyGGUFLayout"

# The attribute of a storage that holds its `DamageCheck`.
_DAMAGE_CHECK = "_lazygguf_damage_check"

StateDict = dict[str, Tensor]

aten = torch.ops.aten

_PLAIN_QTYPES = {dtype: qtype for qtype, dtype in PLAIN_DTYPES.items()}

_SPELLINGS_OF_TO = (aten.to.device, aten.to.dtype_layout, aten._to_copy.default)
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__

# The attribute of a layer's weight that holds a weak reference to the layer's `AssignmentHook`.
_ASSIGNMENT_HOOK = "_lazygguf_assignment_hook"

# Given a weight as it was before `weight.data = new`.
AssignmentHook = Callable[[Tensor], None]

# The shapes of the packed weights that torch.compile has seen an operation on.
_TRACED_SHAPES: set[tuple[int, ...]] = set()


def is_quantized(tensor: object) -> bool:
    """Return whether `tensor` holds GGUF blocks. ComfyUI's own quantized formats do not count."""
    return isinstance(tensor, QuantizedTensor) and tensor._layout_cls == LAYOUT


def packed_bytes(weight: Tensor) -> Tensor:
    """Return the uint8 [rows, bytes per row] inside a packed weight."""
    return cast(QuantizedTensor, weight)._qdata


def params_of(weight: Tensor) -> GGMLParams:
    return cast(QuantizedTensor, weight)._params


def with_params(weight: Tensor, data: Tensor | None = None, **changes: object) -> GGMLTensor:
    """Return a packed weight over the same bytes, or over `data`, with some parameters changed."""
    params = dataclasses.replace(params_of(weight), **cast(dict[str, Any], changes))
    return GGMLTensor(packed_bytes(weight) if data is None else data, LAYOUT, params)


def has_plain_rows(weight: Tensor) -> bool:
    """Return whether the weight is packed, and each row of its bytes is a finished row."""
    if not has_whole_rows(weight):
        return False
    params = params_of(weight)
    return params.rows_stand_alone and not params.zero_rows and params.patches is None


def has_whole_rows(weight: Tensor) -> bool:
    """Return whether the weight is packed, and its rows are whole blocks."""
    if not is_quantized(weight):
        return False
    params = params_of(weight)
    stored_rows = math.prod(params.orig_shape[:-1]) - params.zero_rows
    return bool(params.parts) or packed_bytes(weight).shape[0] == stored_rows


def set_damage_check(data: Tensor, damage_check: DamageCheck) -> None:
    """Attach a damage check to a file's raw bytes. Views of them, and `pack`, inherit it."""
    setattr(data.untyped_storage(), _DAMAGE_CHECK, damage_check)


def damage_check_of(plain: Tensor) -> DamageCheck | None:
    return getattr(plain.untyped_storage(), _DAMAGE_CHECK, None)


def set_assignment_hook(weight: Tensor, method: AssignmentHook) -> None:
    setattr(weight, _ASSIGNMENT_HOOK, weakref.WeakMethod(method))


class GGMLTensor(QuantizedTensor):
    """A weight that stays in its GGUF blocks.

    `shape` and `dtype` are those of the weight, and `nbytes` is the packed size. The dtype is only
    a label: it says what an operation without a packed form gives.
    """

    _qdata: Tensor
    _params: GGMLParams

    def __new__(cls, data: Tensor, *parts: Any, requires_grad: bool = False) -> GGMLTensor:
        """Wrap bytes with a layout and parameters, or alone a packed weight as a parameter.

        accelerate moves a parameter by calling its class in the second way, as for `Parameter`.
        """
        if parts:
            return super().__new__(cls, data, *parts)
        return cast(GGMLTensor, Parameter(data, requires_grad))

    def __init__(self, data: Tensor, *parts: Any, requires_grad: bool = False) -> None:
        if parts:
            super().__init__(data, *parts)

    @classmethod
    def pack(
        cls, data: Tensor, qtype: int, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> GGMLTensor:
        """Wrap the bytes of a `shape` tensor without copying them."""
        fmt = PACKABLE[qtype]
        # Some converters flatten a weight whose rows are not whole blocks.
        width = shape[-1] if shape[-1] % fmt.size == 0 else fmt.size
        qdata = data.reshape(math.prod(shape) // width, width // fmt.size * fmt.nbytes)
        params = GGMLParams(
            None, dtype, tuple(shape), int(qtype), damage_check=damage_check_of(data)
        )
        return cls(qdata, LAYOUT, params)

    @property
    def tensor_type(self) -> QuantType:
        return quant_type(self._params.qtype)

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

    @classmethod
    def __metadata_guard__(cls, compiled_for: Any, context: Any) -> bool:
        """Return whether torch.compile may reuse a graph for this weight.

        Code that only looks at a weight's type, as `comfy.ops.linear_input_act` does, is right for
        any patches. Only a graph that computes with a weight has its patches built in.
        """
        old, new = (
            each["non_tensor_fields"] | {"damage_check": None} for each in (compiled_for, context)
        )
        if new["orig_shape"] in _TRACED_SHAPES:
            return old == new
        return old | {"patches": None} == new | {"patches": None}

    def data_ptr(self) -> int:
        return self._addressed.data_ptr()

    def storage(self) -> torch.TypedStorage:
        return self._addressed.storage()

    @property
    def _addressed(self) -> Tensor:
        """The tensor whose address and storage stand for this one's.

        ComfyUI's `unpin_memory` finds a layer's parameter by the address of its packed bytes.
        safetensors reads dense values from the address of a state-dict entry, which ComfyUI may
        have wrapped in a parameter that is not frozen.
        """
        is_frozen_parameter = isinstance(self, Parameter) and not self.requires_grad
        return self._qdata if is_frozen_parameter else self._dense

    @functools.cached_property
    def _dense(self) -> Tensor:
        return with_params(self, orig_dtype=torch.float32).dequantize().to(self.dtype)

    def _assign(self, new: Tensor) -> None:
        """Do `self.data = new`, for which torch would change only this wrapper, and not its bytes.

        Dense values become a packed matrix of floats, so the weight keeps its class.
        """
        with torch.inference_mode(self.is_inference()), torch._C.DisableTorchFunctionSubclass():
            before, dtype = self._copy_with(), new.dtype
            if is_quantized(new) and params_of(new).patches in (None, params_of(self).patches):
                value = with_params(new, matmul=self._params.matmul)
            else:
                new = new.dequantize() if isinstance(new, QuantizedTensor) else new.detach()
                value = _as_packed(new if new.dtype in _PLAIN_QTYPES else new.float(), dtype)
            _SET_DATA(self, value)
            self._qdata, self._params = packed_bytes(value), params_of(value)
        self.__dict__.pop("_dense", None)
        if (reference := vars(self).get(_ASSIGNMENT_HOOK)) and (hook := reference()):
            hook(before)

    def share_memory_(self) -> GGMLTensor:
        mapped.give_own_memory(self._qdata)
        self._qdata.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._qdata.is_shared()

    def __copy__(self) -> Tensor:
        return _rebuild(self._qdata, self._params, isinstance(self, Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _rebuild(self._qdata.clone(), self._params, isinstance(self, Parameter))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the weight packed, or dense if it has patches, which hold other models."""
        self._params.check_all()
        if self._params.patches is not None:
            return copy.copy(self)._dense.__reduce_ex__(protocol)
        return _rebuild, (self._qdata, self._params, isinstance(self, Parameter))

    def __repr__(self) -> str:
        return (
            f"GGMLTensor({self.tensor_type.name}, {tuple(self.shape)}, {self.dtype}, {self.device})"
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Outside inference mode, torch would split this into a transpose and a matmul.
        if func is functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            if is_quantized(given["weight"]):
                operands = (given["input"], given["weight"], given.get("bias"))
                return cls.__torch_dispatch__(aten.linear.default, types, operands)
        if func == _SET_DATA and isinstance(args[0], GGMLTensor):
            return args[0]._assign(args[1])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for operand in (*args, *(kwargs or {}).values()):
            for weight in operand if isinstance(operand, list | tuple) else (operand,):
                if is_quantized(weight) and is_traced(weight._qdata):
                    _TRACED_SHAPES.add(weight._params.orig_shape)
        if func is aten.copy_.default and is_quantized(args[1]):
            target, source = args[:2]
            if not isinstance(target, QuantizedTensor):
                return target.copy_(with_params(source, orig_dtype=torch.float32).dequantize())
            if target._qdata is source._qdata:
                return target
            vars(target).pop("_dense", None)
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
        """Move a weight. One that leaves a GPU goes back to its map, at no cost in time or RAM."""
        weight, given = args[0], (*args[1:], *kwargs.values())
        device = next((arg for arg in given if isinstance(arg, torch.device)), weight.device)
        extent = mapped.extent_of(weight._qdata) if device != weight.device else None
        if extent and device.type == "cpu":
            dtype = next((arg for arg in given if isinstance(arg, torch.dtype)), weight.dtype)
            return with_params(weight, extent.tensor_like(weight._qdata), orig_dtype=dtype)
        if extent:
            weight._params.check_all()
        if func is aten.to.device:  # The base class would dequantize for this spelling.
            func = aten.to.dtype_layout
        moved = super().__torch_dispatch__(func, types, args, kwargs)
        if extent:
            mapped.record_source(moved._qdata, extent)
        return moved


def _rebuild(data: Tensor, params: GGMLParams, is_parameter: bool) -> Tensor:
    weight = GGMLTensor(data, LAYOUT, params)
    return Parameter(weight, requires_grad=False) if is_parameter else weight


def _writes_to_first_argument(func: torch._ops.OpOverload) -> bool:
    alias = func._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def _as_packed(floats: Tensor, label: torch.dtype) -> GGMLTensor:
    data = floats.contiguous().view(torch.uint8)
    return GGMLTensor.pack(data, _PLAIN_QTYPES[floats.dtype], floats.shape, label)


def pack_floats(tensor: Tensor) -> Tensor:
    """Treat a matrix of floats as packed too. Any other tensor is returned as it is.

    The matrix then stays in the map and is widened a tile at a time, and no LoRA is merged into it.
    """
    if is_quantized(tensor) or tensor.ndim < 2 or not tensor.numel():
        return tensor
    return _as_packed(tensor, tensor.dtype) if tensor.dtype in _PLAIN_QTYPES else tensor


def pack_halves(tensor: Tensor) -> Tensor:
    """Treat a matrix of F16 or BF16 as packed, as `pack_floats` does."""
    return tensor if tensor.dtype == torch.float32 else pack_floats(tensor)
