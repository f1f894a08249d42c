"""Layers that hold no weight until they are loaded, and keep a packed one packed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.float
import comfy.ops
import torch
from torch import Tensor
from torch.nn import Parameter, functional

from .. import dequant
from ..quant.tensor import is_quantized, with_params
from .lora import PATCHES_PENDING, option_dtype

# A dense weight of more elements than this is not widened to the model's type.
_SMALL = 1 << 16


class LazyLayer(torch.nn.Module):
    """What Linear, Embedding and MoEExperts share. It comes before the host's class."""

    weight: Any
    bias: Any
    weight_function: list[Any]

    dequant_dtype: Any = None
    patch_dtype: Any = None
    # The weight's name in the patcher, once `patches.attach` has made this layer's LoRAs lazy.
    patch_key: str | None = None

    def _init_empty(self, shape: tuple[int, ...], bias: bool, device: Any, dtype: Any) -> None:
        torch.nn.Module.__init__(self)
        self.weight_shape = shape
        self.factory_kwargs = {"device": device, "dtype": dtype or torch.get_default_dtype()}
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        if bias:
            self.bias = Parameter(torch.empty(shape[:-1], device=device, dtype=dtype), False)

    def _cast_loaded(self, given: Tensor, share: bool) -> Tensor:
        dtype = self.factory_kwargs["dtype"]
        if is_quantized(given):
            # A model declared in fp8 only stores in it: nothing computes there.
            return with_params(given, orig_dtype=dtype if dtype.itemsize > 1 else torch.bfloat16)
        if given.numel() > _SMALL and given.element_size() < dtype.itemsize:
            dtype = given.dtype
        return given.to(dtype, copy=not share)

    def _switch_to_comfy_quant(self, operations: Any) -> None:
        """Turn into the host's own layer for a weight that the host's formats quantized."""
        raise NotImplementedError

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *report: Any) -> None:
        key, (_, missing, _, errors) = prefix + "weight", report
        given = state.get(key)
        if prefix + "comfy_quant" in state and not hasattr(self, "uses_comfy_quant"):
            dtype = self.factory_kwargs["dtype"]
            self._switch_to_comfy_quant(
                comfy.ops.mixed_precision_ops({}, dtype, full_precision_mm=True)
            )
            self.uses_comfy_quant = True
            return self._load_from_state_dict(state, prefix, metadata, *report)
        if given is None:
            missing.extend([key] if self.weight is None else [])
        elif given.shape != self.weight_shape:
            errors.append(f"size mismatch for {key}: {tuple(given.shape)}, not {self.weight_shape}")
            del state[key]
        elif not hasattr(self, "uses_comfy_quant"):
            share = metadata.get("assign_to_params_buffers", False)
            state[key] = self.weight = Parameter(self._cast_loaded(given, share), False)
        return super()._load_from_state_dict(state, prefix, metadata, *report)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        weight = self.weight
        if not isinstance(weight, comfy.ops.QuantizedTensor):
            return super()._apply(fn, recurse)
        # torch would move it by assigning `.data`, which leaves the packed bytes where they were.
        moved, self.weight = fn(weight), None
        try:
            return super()._apply(fn, recurse)
        finally:
            self.weight = weight if moved is weight else Parameter(moved, False)

    def convert_weight(self, weight: Tensor, inplace: bool = False, **kwargs: Any) -> Tensor:
        """The base for the host to patch or merge."""
        return (
            dequant.dequantize_tensor(with_params(weight, patches=None))
            if is_quantized(weight)
            else weight
        )

    def set_weight(
        self,
        weight: Tensor,
        inplace_update: bool = False,
        seed: Any = None,
        return_weight: bool = False,
        **kwargs: Any,
    ) -> Tensor | None:
        """Take the host's merged weight. A packed layer drops it, and patches as it runs."""
        packed = is_quantized(self.weight)
        if packed and inplace_update:
            raise RuntimeError(
                "Hook LoRAs change weights in place, which packed GGUF weights do not allow. "
                "Use the Load LoRA node, or load this model from safetensors."
            )
        if packed and self.patch_key and weight.shape == self.weight.shape and not return_weight:
            self.weight = Parameter(
                with_params(self.weight.to(weight.device), patches=PATCHES_PENDING), False
            )
            return None
        weight = comfy.float.stochastic_rounding(weight, self.weight.dtype, seed=seed or 0)
        if return_weight:
            return weight
        if inplace_update:
            self.weight.data.copy_(weight)
        else:
            self.weight = Parameter(weight, False)
        return None

    def _cast_bias_weight(self, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any, Any]:
        """The weight, bias and stream. Asked for in its own type, a packed weight stays so."""
        if self.weight is None:
            raise RuntimeError(
                f"A layer of the shape {self.weight_shape} was given no weight by its file."
            )
        own = self.weight.dtype if is_quantized(self.weight) and not self.weight_function else dtype
        return comfy.ops.cast_bias_weight(
            self, dtype=own, device=device, bias_dtype=dtype, offloadable=True
        )

    def _linear(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if not is_quantized(weight):
            return functional.linear(x, weight.to(x.dtype), bias)
        patches, rounding = self.weight._params.patches, option_dtype(self.dequant_dtype)
        dequantized = x.dtype if rounding is None or rounding == torch.float32 else rounding
        if dequantized == x.dtype and (patches is None or patches.factors is not None):
            out = dequant.base_linear(x, weight._qdata, weight._params, bias)
            return out if patches is None else patches.add_to(out, x)
        base = dequant.dequantize_rows(weight._qdata, weight._params, dequantized)
        base = base.view(weight.shape).to(x.dtype)
        return functional.linear(x, base if patches is None else patches(base), bias)


class GGMLOps(comfy.ops.manual_cast):
    """An instance has its own Linear class, so that options set on it reach only its model."""

    def __init__(self, dequant_dtype: Any = None, patch_dtype: Any = None) -> None:
        options = {"dequant_dtype": dequant_dtype, "patch_dtype": patch_dtype}
        self.__dict__["Linear"] = type("Linear", (type(self).Linear,), options)

    class Linear(LazyLayer, comfy.ops.manual_cast.Linear):
        # Without this, ComfyUI 0.42's `linear_input_act` fetches the weight to try a fused kernel
        # that our layout lacks, may dequantize it whole, and then calls the layer all the same.
        comfy_force_forward = True

        def __init__(
            self,
            in_features: int,
            out_features: int,
            bias: bool = True,
            device: Any = None,
            dtype: Any = None,
        ) -> None:
            self._init_empty((out_features, in_features), bias, device, dtype)
            self.in_features, self.out_features = in_features, out_features

        def _switch_to_comfy_quant(self, operations: Any) -> None:
            arguments = (self.in_features, self.out_features, self.bias is not None)
            self.__class__ = operations.Linear
            operations.Linear.__init__(self, *arguments, **self.factory_kwargs)

        def forward_comfy_cast_weights(self, input: Tensor) -> Tensor:
            weight, bias, stream = self._cast_bias_weight(input.device, input.dtype)
            out = self._linear(input, weight, bias)
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)
            return out

    class Embedding(LazyLayer, comfy.ops.manual_cast.Embedding):
        max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

        def __init__(
            self,
            num_embeddings: int,
            embedding_dim: int,
            padding_idx: int | None = None,
            device: Any = None,
            dtype: Any = None,
        ) -> None:
            self._init_empty((num_embeddings, embedding_dim), False, device, dtype)
            self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
            self.padding_idx = padding_idx

        def _switch_to_comfy_quant(self, operations: Any) -> None:
            # Mixed in, not replaced: Gemma's subclass scales the output.
            self.__class__ = type(type(self).__name__, (type(self), operations.Embedding), {})
            self.weight = Parameter(torch.empty(self.weight_shape, **self.factory_kwargs), False)

        def forward_comfy_cast_weights(self, input: Tensor, out_dtype: Any = None) -> Tensor:
            if self.weight is not None and not is_quantized(self.weight):
                return super().forward_comfy_cast_weights(input, out_dtype=out_dtype)
            if dequant.has_plain_rows(self.weight) and not self.weight_function:
                # The table stays where it is.
                return dequant.embedding(input, self.weight, out_dtype)
            dtype = out_dtype or getattr(self.weight, "dtype", torch.float32)
            weight, bias, stream = self._cast_bias_weight(input.device, dtype)
            out = dequant.embedding(input, weight, dtype)
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)
            return out

        def host_rows(self, input: Tensor, out_dtype: Any = None) -> Tensor:
            """ComfyUI 0.42's own indexes the weight, which dequantizes the whole table each time."""
            if is_quantized(self.weight):
                return self.forward_comfy_cast_weights(input, out_dtype)
            return super().host_rows(input, out_dtype=out_dtype)

    class MoEExperts(LazyLayer, comfy.ops.CastWeightBiasOp):
        """A bank of Linears, [experts, out, in]. Only the experts that run are dequantized."""

        comfy_cast_weights = True
        _resident: tuple[Any, Any] | None = None

        def __init__(
            self,
            num_experts: int,
            in_features: int,
            out_features: int,
            bias: bool = True,
            device: Any = None,
            dtype: Any = None,
        ) -> None:
            self._init_empty((num_experts, out_features, in_features), bias, device, dtype)

        def _switch_to_comfy_quant(self, operations: Any) -> None:
            (experts, rows, width), bias = self.weight_shape, self.bias is not None
            self.__class__ = operations.MoEExperts
            operations.MoEExperts.__init__(self, experts, width, rows, bias, **self.factory_kwargs)

        @contextlib.contextmanager
        def bank_resident(self, input: Tensor) -> Iterator[Any]:
            comfy.ops.run_every_op()
            weight, bias, stream = self._cast_bias_weight(input.device, input.dtype)
            patched = is_quantized(weight) and weight._params.patches is not None
            self._resident = (
                dequant.dequantize_tensor(weight, input.dtype) if patched else weight,
                bias,
            )
            try:
                yield self
            finally:
                self._resident = None
                comfy.ops.uncast_bias_weight(self, weight, bias, stream)

        def expert_linear(self, input: Tensor, i: int) -> Tensor:
            if self._resident is None:
                with self.bank_resident(input):
                    return self.expert_linear(input, i)
            weight, bias = self._resident
            return dequant.linear(
                input, dequant.expert(weight, i), None if bias is None else bias[i]
            )
