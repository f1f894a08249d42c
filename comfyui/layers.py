"""Layers that hold no weight until they are loaded, and keep a packed one packed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import comfy.ops
import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.types import Device

from .. import ops
from ..dequant import DtypeOption, dequantize_tensor, option_dtype
from ..errors import GGUFError
from ..quant import lasting
from ..quant.matmuls import EXACT
from ..quant.tensor import StateDict, is_quantized, packed_bytes, params_of, with_params
from . import host
from .patching import custom_ops
from .patching.patched_layer import PatchedLayer
from .text_encoders import encode_progress

lasting.allocation = host.outside_allocation_graph

# A dense weight of more elements than this is not upcast to the model's dtype.
_LARGEST_UPCAST = 1 << 16


# The keys of the weights that have a row for each token.
_TOKEN_ROWS = ("embed_tokens.weight", "lm_head.weight")


def _unpacked_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype to dequantize to: bfloat16 in place of fp8, which is only for storage."""
    return dtype if dtype.itemsize > 1 else torch.bfloat16


def is_near_vocab_size(rows: int, declared: int) -> bool:
    """Say whether an embedding differs from its declared length only by padding or a few tokens."""
    return abs(rows - declared) <= 0.02 * declared


class GGMLLayer(PatchedLayer):
    """What Linear, Embedding and MoEExperts share. It precedes ComfyUI's class in their bases."""

    # The weight is None until it is loaded, so that building a model takes no memory.
    weight: Tensor
    bias: Tensor | None
    weight_function: list[Callable[[Tensor], Tensor]]
    bias_function: list[Callable[[Tensor], Tensor]]

    dequant_dtype: DtypeOption = None
    # For ComfyUI's own quant formats: it dequantizes them for encoders, but not for diffusion.
    full_precision_mm = True

    def _init_empty(
        self, shape: tuple[int, ...], bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        torch.nn.Module.__init__(self)
        self._init_patches()
        self.weight_shape = shape
        self.factory_kwargs: dict[str, Any] = {
            "device": device,
            "dtype": dtype or torch.get_default_dtype(),
        }
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        if bias:
            empty = torch.empty(shape[:-1], device=device, dtype=dtype)
            self.bias = Parameter(empty, requires_grad=False)

    def fit_to_vocabulary(self, key: str, given: Tensor) -> None:
        """Take the number of tokens of an embedding or an output head from the file's weight.

        T5's may differ only a little, because that number is all that tells T5 from UMT5.
        """
        if given.ndim == 2 and given.shape[1:] == self.weight_shape[1:]:
            is_near = is_near_vocab_size(len(given), self.weight_shape[0])
            if (key.endswith("shared.weight") and is_near) or key.endswith(_TOKEN_ROWS):
                self.weight_shape = tuple(given.shape)
                name = "out_features" if hasattr(self, "out_features") else "num_embeddings"
                setattr(self, name, len(given))

    def _cast_loaded(self, given: Tensor, share: bool) -> Tensor:
        """Return a loaded weight in the layer's dtype. A packed one stays packed."""
        dtype = self.factory_kwargs["dtype"]
        if is_quantized(given) and params_of(given).patches is not None:
            # It is from the state dict of a patched model, and the patches are a part of its value.
            given = dequantize_tensor(given)
        if is_quantized(given):
            # `matmul` is this model's choice, and not that of the one whose state dict it is.
            own = params_of(self.weight).matmul if is_quantized(self.weight) else EXACT
            return with_params(given, orig_dtype=_unpacked_dtype(dtype), matmul=own)
        if given.numel() > _LARGEST_UPCAST and given.element_size() < dtype.itemsize:
            dtype = given.dtype
        return given.to(dtype, copy=not share)

    def _switch_to_comfy_quant(self, operations: Any) -> None:
        """Become ComfyUI's own layer, for a safetensors weight in one of ComfyUI's quant formats.

        One `custom_operations` builds all of a loader's encoders, before any weight is seen. So a
        layer can only change its class once it is loading.
        """
        raise NotImplementedError

    def _load_from_state_dict(
        self, state_dict: StateDict, prefix: str, metadata: Any, *report: Any
    ) -> None:
        _strict, missing_keys, _unexpected_keys, errors = report
        key = prefix + "weight"
        given = state_dict.get(key)
        if given is not None:
            self.fit_to_vocabulary(key, given)
        if prefix + "comfy_quant" in state_dict and not hasattr(self, "uses_comfy_quant"):
            host.COMFY_QUANTS.require()
            dtype = _unpacked_dtype(self.factory_kwargs["dtype"])
            self._switch_to_comfy_quant(
                comfy.ops.mixed_precision_ops({}, dtype, full_precision_mm=self.full_precision_mm)
            )
            self.uses_comfy_quant = True
            return self._load_from_state_dict(state_dict, prefix, metadata, *report)
        if given is None:
            if self.weight is None:
                missing_keys.append(key)
        elif given.shape != self.weight_shape:
            errors.append(f"size mismatch for {key}: {tuple(given.shape)}, not {self.weight_shape}")
            del state_dict[key]
        elif not hasattr(self, "uses_comfy_quant"):
            if not given.is_floating_point():
                errors.append(f"{key} holds integers, and has no comfy_quant to say what they mean")
            share = metadata.get("assign_to_params_buffers", False)
            self.weight = Parameter(self._cast_loaded(given, share), requires_grad=False)
            state_dict[key] = self.weight
        return super()._load_from_state_dict(state_dict, prefix, metadata, *report)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> GGMLLayer:
        weight = self.weight
        if not isinstance(weight, comfy.ops.QuantizedTensor):
            return super()._apply(fn, recurse)
        # torch would move it by assigning `.data`, which leaves the packed bytes where they were.
        moved = weight if self.is_held_back else fn(weight)
        self.weight = None  # type: ignore[assignment]
        try:
            return super()._apply(fn, recurse)
        finally:
            self.weight = weight if moved is weight else Parameter(moved, requires_grad=False)

    @contextlib.contextmanager
    def _cast_bias_weight(
        self, device: torch.device, dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the weight and bias for one call, through ComfyUI's `cast_bias_weight`.

        A packed weight stays packed if it is cast to its own dtype.
        """
        if (stored := self._parameters["weight"]) is None:
            raise RuntimeError(
                f"A layer of the shape {self.weight_shape} was given no weight by its file."
            )
        stays_packed = is_quantized(stored) and not self.weight_function
        own = params_of(stored).orig_dtype if stays_packed else dtype
        weight, bias, offload = comfy.ops.cast_bias_weight(
            self, dtype=own, device=device, bias_dtype=dtype, offloadable=True
        )
        try:
            self._prepare_patches(device, stream=offload[0] if offload else None)
            yield self._with_own_patches(weight, device) if stays_packed else weight, bias
        finally:
            self.patch_copies.end_call(device)
            comfy.ops.uncast_bias_weight(self, weight, bias, offload)


def _rounded(weight: Tensor, dequant_dtype: DtypeOption, dtype: torch.dtype) -> Tensor:
    """Return the dense, patched weight in `dtype`, rounded to `dequant_dtype` on the way.

    The weight is rounded before its patches are merged, so that they are not.
    """
    patches = params_of(weight).patches
    base = dequantize_tensor(with_params(weight, patches=None), dtype, dequant_dtype)
    return base if patches is None else patches.merge_into(base)


class GGMLOps(comfy.ops.manual_cast):
    """The layers to give ComfyUI as `custom_operations`.

    An instance has its own Linear class, so that options set on it reach only its model.
    """

    def __init__(self, dequant_dtype: DtypeOption = None, patch_dtype: DtypeOption = None) -> None:
        options = {"dequant_dtype": dequant_dtype, "patch_dtype": patch_dtype}
        self.__dict__["Linear"] = type("Linear", (type(self).Linear,), options)

    class Linear(GGMLLayer, comfy.ops.manual_cast.Linear):
        # Without this, ComfyUI 0.42's `linear_input_act` fetches the weight to try a fused kernel
        # that our layout lacks, may dequantize it whole, and then calls the layer all the same.
        comfy_force_forward = True

        def __init__(
            self,
            in_features: int,
            out_features: int,
            bias: bool = True,
            device: Device = None,
            dtype: torch.dtype | None = None,
        ) -> None:
            self._init_empty((out_features, in_features), bias, device, dtype)
            self.in_features, self.out_features = in_features, out_features
            self._handle = torch.tensor([custom_ops.handle_for(self)], device="cpu")

        def _switch_to_comfy_quant(self, operations: Any) -> None:
            arguments = (self.in_features, self.out_features, self.bias is not None)
            self.__class__ = operations.Linear
            operations.Linear.__init__(self, *arguments, **self.factory_kwargs)

        def register_parameter(self, name: str, param: Any) -> None:
            super().register_parameter(name, param)
            if name == "weight":
                self._is_packed = is_quantized(param)

        def __setstate__(self, state: dict[str, Any]) -> None:
            super().__setstate__(state)
            self._handle = torch.tensor([custom_ops.handle_for(self)], device="cpu")

        def forward_comfy_cast_weights(self, input: Tensor) -> Tensor:
            # This reads no weight, because torch.compile would then tie its graph to that one.
            if not torch.compiler.is_compiling():
                encode_progress.reach(self)
            elif self._is_packed and not torch.is_grad_enabled():
                return custom_ops.run_layer(input, self._handle, self.out_features)
            return self.run(input)

        def _needs_no_cast(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
            """Say whether ComfyUI's cast would change nothing, and only take its time."""
            if not self._is_packed or self.weight_function or self.bias_function:
                return False
            if "_v" in vars(self) or packed_bytes(weight).device != x.device:
                return False
            return bias is None or (bias.dtype == x.dtype and bias.device == x.device)

        def run(self, x: Tensor) -> Tensor:
            """Compute the layer's output. A compiled graph calls this through `custom_ops`."""
            # As attributes, torch finds these only after a lookup has failed.
            stored: dict[str, Any] = self._parameters
            weight, bias = stored["weight"], stored["bias"]
            if self._needs_no_cast(x, weight, bias):
                return self._linear(x, weight, bias)
            with self._cast_bias_weight(x.device, x.dtype) as (weight, bias):
                return self._linear(x, weight, bias)

        def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            rounding = option_dtype(self.dequant_dtype)
            rounds = rounding not in (None, torch.float32, x.dtype) and is_quantized(weight)
            if rounds and params_of(weight).matmul == EXACT:
                return functional.linear(x, _rounded(weight, rounding, x.dtype), bias)
            return ops.linear(x, weight, bias, exact=host.is_training())

    class Embedding(GGMLLayer, comfy.ops.manual_cast.Embedding):
        max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False
        _short_embedding: tuple[str, int] | None = None

        def __init__(
            self,
            num_embeddings: int,
            embedding_dim: int,
            padding_idx: int | None = None,
            device: Device = None,
            dtype: torch.dtype | None = None,
        ) -> None:
            self._init_empty((num_embeddings, embedding_dim), False, device, dtype)
            self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
            self.padding_idx, self.declared_rows = padding_idx, num_embeddings

        def refuse_ids_out_of_range(self, path: str) -> int:
            """Return how many rows the file at `path` has, and refuse any later id beyond them."""
            padding = params_of(self.weight).zero_rows if is_quantized(self.weight) else 0
            rows = self.num_embeddings - padding
            # Looking at the ids makes a GPU wait, so an embedding of the usual length is spared.
            if rows < self.declared_rows:
                self._short_embedding = (path, rows)
            return rows

        def _check_ids(self, ids: Tensor) -> None:
            if self._short_embedding and ids.numel() and not torch.compiler.is_compiling():
                (path, rows), largest = self._short_embedding, int(ids.max())
                if largest >= rows:
                    raise GGUFError(
                        path,
                        f"the prompt has the token {largest}, but the table has only {rows} rows",
                        "Take any special token out of the prompt, or use the model's own encoder.",
                    )

        def _switch_to_comfy_quant(self, operations: Any) -> None:
            # Mixed in, not replaced: Gemma's subclass scales the output.
            self.__class__ = type(type(self).__name__, (type(self), operations.Embedding), {})
            empty = torch.empty(self.weight_shape, **self.factory_kwargs)
            self.weight = Parameter(empty, requires_grad=False)

        def forward_comfy_cast_weights(
            self, input: Tensor, out_dtype: torch.dtype | None = None
        ) -> Tensor:
            self._check_ids(input)
            if self.weight is not None and not is_quantized(self.weight):
                return super().forward_comfy_cast_weights(input, out_dtype=out_dtype)
            if ops.stays_packed(self.weight) and not self.weight_function:
                # Only the rows asked for are moved, so the weight needs no cast.
                return ops.embedding(input, self.weight, out_dtype)
            dtype = out_dtype or getattr(self.weight, "dtype", torch.float32)
            with self._cast_bias_weight(input.device, dtype) as (weight, _):
                return ops.embedding(input, weight, dtype)

        def host_rows(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
            """Look up rows without dequantizing the others.

            ComfyUI 0.42's own method indexes the weight, which dequantizes all of it each time.
            """
            if is_quantized(self.weight):
                return self.forward_comfy_cast_weights(input, out_dtype)
            self._check_ids(input)
            return super().host_rows(input, out_dtype=out_dtype)

    class MoEExperts(GGMLLayer, comfy.ops.CastWeightBiasOp):
        """A bank of Linears, [experts, out, in]. Only the experts that run are dequantized."""

        comfy_cast_weights = True
        _resident: tuple[Tensor, Tensor | None] | None = None

        def __init__(
            self,
            num_experts: int,
            in_features: int,
            out_features: int,
            bias: bool = True,
            device: Device = None,
            dtype: torch.dtype | None = None,
        ) -> None:
            self._init_empty((num_experts, out_features, in_features), bias, device, dtype)

        def _switch_to_comfy_quant(self, operations: Any) -> None:
            (experts, rows, width), bias = self.weight_shape, self.bias is not None
            self.__class__ = operations.MoEExperts
            operations.MoEExperts.__init__(self, experts, width, rows, bias, **self.factory_kwargs)

        @contextlib.contextmanager
        def bank_resident(self, input: Tensor) -> Iterator[GGMLLayer]:
            comfy.ops.run_every_op()
            with self._cast_bias_weight(input.device, input.dtype) as (weight, bias):
                patched = is_quantized(weight) and params_of(weight).patches is not None
                bank = dequantize_tensor(weight, input.dtype) if patched else weight
                self._resident = (bank, bias)
                try:
                    yield self
                finally:
                    self._resident = None

        def expert_linear(self, input: Tensor, i: int) -> Tensor:
            if self._resident is None:
                with self.bank_resident(input):
                    return self.expert_linear(input, i)
            weight, bias = self._resident
            bias_of_expert = None if bias is None else bias[i]
            return ops.linear(input, ops.expert(weight, i), bias_of_expert, host.is_training())
