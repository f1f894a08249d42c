"""One layer's LoRAs and other patches, applied each time that it runs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import comfy.lora
import comfy.weight_adapter
import torch
from torch import Tensor
from torch.nn import functional

from ...quant.dispatch import is_traced
from .. import host
from . import custom_ops
from .patch_copies import PatchCopies

# An entry of `ModelPatcher.patches[key]`: strength, value, strength_model, offset and function.
# The value is a weight adapter, a tuple such as ("diff", (tensor,)), or a list for a model merge.
Patch = tuple[Any, ...]

# The part of a weight that a patch is for, such as the K of a fused QKV: axis, start and length.
Offset = tuple[int, int, int] | None


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a patch's value with `function` applied to each of its tensors.

    Those of a model merge are left alone, because they belong to the other model.
    """
    if type(value) is Tensor:
        return function(value)
    if isinstance(value, comfy.weight_adapter.WeightAdapterBase):
        adapter = copy.copy(value)
        adapter.weights = _map_tensors(tuple(value.weights), function)
        return adapter
    if type(value) is tuple:
        return tuple(_map_tensors(item, function) for item in value)
    return value


def tensors_of(patches: Iterable[Patch]) -> list[Tensor]:
    """Return the tensors of the patches, each of them once."""
    found: dict[int, Tensor] = {}
    for patch in patches:
        _map_tensors(patch[1], lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


def _kind(value: object) -> str | None:
    """Return the tag of a patch's value, such as "diff", or None if it is no tagged tuple."""
    return value[0] if isinstance(value, tuple) and len(value) == 2 else None


def resizes(patches: Sequence[Patch], weight: Tensor, key: str) -> bool:
    """Say whether a patch changes the weight's shape, as Flux's control LoRAs do."""
    if not patches:
        return False
    if host.HAS_CALCULATE_SHAPE:
        return tuple(comfy.lora.calculate_shape(patches, weight, key)) != weight.shape
    for _, value, _, offset, _ in patches:
        new_shape = None
        if isinstance(value, comfy.weight_adapter.LoRAAdapter):
            new_shape = value.weights[5]
        elif _kind(value) == "diff" and len(value[1]) > 1 and value[1][1]["pad_weight"]:
            new_shape = value[1][0].shape
        if offset is None and new_shape is not None and tuple(new_shape) != weight.shape:
            return True
    return False


class PlainLoRA(NamedTuple):
    """A patch that adds `scale * up @ down` to the weight, or to the part of it at `offset`."""

    up: Tensor
    down: Tensor
    scale: float
    offset: Offset


def plain_lora(patch: Patch, shape: Sequence[int]) -> PlainLoRA | None:
    """Return the patch as a `PlainLoRA`, or None if it is more than that.

    It is plain if `comfy.lora.calculate_weight` would only add the matmul of two factors.
    """
    strength, adapter, strength_model, offset, function = patch
    is_lora = type(adapter) is comfy.weight_adapter.LoRAAdapter
    if not is_lora or strength_model != 1 or function is not None:
        return None
    # The rest are a LoCon's middle, a DoRA's scale and a change of shape.
    up, down, alpha, *extras = adapter.weights
    if len(shape) != 2 or any(extra is not None for extra in extras):
        return None
    rows, width = (offset[2] if offset and offset[0] == axis else shape[axis] for axis in (0, 1))
    rank = len(down)
    if (len(up), up.numel(), down.numel()) != (rows, rows * rank, rank * width):
        return None
    scale = strength * (1.0 if alpha is None or not rank else alpha / rank)
    return PlainLoRA(up, down, float(scale), tuple(offset) if offset else None)


def _joined(factors: list[Tensor], axis: int, dtype: torch.dtype) -> Tensor:
    """Return the factors side by side, as one matrix of this dtype."""
    matrices = [factor if factor.ndim == 2 else factor.flatten(1) for factor in factors]
    if any(matrix.itemsize == 1 for matrix in matrices):  # torch cannot join fp8 everywhere.
        matrices = [matrix.to(dtype) for matrix in matrices]
    joined = matrices[0] if len(matrices) == 1 else torch.cat(matrices, axis)
    return joined if joined.dtype == dtype else joined.to(dtype)


def _narrow(tensor: Tensor, offset: Offset, axis: int) -> Tensor:
    """Return the patched part of the layer's output (axis 0 of the weight) or input (axis 1)."""
    return tensor.narrow(-1, *offset[1:]) if offset and offset[0] == axis else tensor


class WeightPatches:
    """The patches in force on one packed weight. A change of them makes a new one of these."""

    def __init__(
        self,
        key: str,
        patches: Sequence[Patch],
        shape: Sequence[int],
        patch_dtype: torch.dtype | None,
        copies: PatchCopies,
    ) -> None:
        self.key, self.patches, self.patch_dtype, self.copies = key, patches, patch_dtype, copies
        loras = [host.LOW_RANK.attempt(plain_lora, patch, shape) for patch in patches]
        self.are_low_rank = all(lora is not None for lora in loras)
        self._handle = custom_ops.handle_for(self)
        self._kept_scales: dict[tuple[Offset, torch.device], Tensor] = {}
        self.loras_by_offset: dict[Offset, list[PlainLoRA]] = {}
        for lora in filter(None, loras):
            if len(lora.down):  # One of rank 0 adds nothing.
                self.loras_by_offset.setdefault(lora.offset, []).append(lora)

    def merge_into(self, weight: Tensor) -> Tensor:
        """Patch a freshly dequantized weight."""
        if is_traced(weight):
            return custom_ops.merge_patches(weight, torch.full((1,), self._handle, device="cpu"))
        return self.calculate_weight(weight)

    def calculate_weight(self, weight: Tensor) -> Tensor:
        """Return `weight` patched by ComfyUI's `calculate_weight`, which may change it in place."""
        dtype = self.patch_dtype or weight.dtype
        patches = [
            (strength, _map_tensors(value, lambda t: self.copies.get(t, weight.device)), *rest)
            for strength, value, *rest in self.patches
        ]
        # A model that is hooked as a LoRA adds its difference from the unpatched weight.
        # As in ComfyUI, nothing else passes that argument, which other packs' wrappers may lack.
        needs_base = any(_kind(patch[1]) == "model_as_lora" for patch in patches)
        base = {"original_weights": {self.key: [(weight.clone(), None)]}} if needs_base else {}
        return comfy.lora.calculate_weight(
            patches, weight.to(dtype), self.key, intermediate_dtype=dtype, **base
        ).to(weight.dtype)

    def _scales(self, loras: list[PlainLoRA], device: torch.device) -> Tensor:
        """Return the scale of each column of the LoRAs' joined `up`."""
        key = (loras[0].offset, device)
        if key not in self._kept_scales:
            options: dict[str, Any] = {"dtype": torch.float32, "device": device}
            parts = [torch.full((len(lora.down),), lora.scale, **options) for lora in loras]
            with host.outside_allocation_graph():
                self._kept_scales[key] = torch.cat(parts)
        return self._kept_scales[key]

    def _factors(
        self, loras: list[PlainLoRA], device: torch.device, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return the `up` and `down` of one LoRA that equals the sum of `loras`.

        They are made for each call, since keeping them would double the LoRAs' memory. The number
        of operations that it takes does not grow with the number of LoRAs.
        """
        exact, get = torch.float32 if dtype == torch.float16 else dtype, self.copies.get
        up = _joined([get(lora.up, device) for lora in loras], 1, exact)
        down = _joined([get(lora.down, device) for lora in loras], 0, exact)
        if len(loras) > 1:
            up.mul_(self._scales(loras, device))
        elif loras[0].scale != 1:
            up = up * loras[0].scale
        if dtype != torch.float16:
            return up, down
        # `x @ down.T` could overflow where the merged weight's output does not. It cannot exceed
        # the largest of `x` once the magnitudes in each row of `down` sum to 1.
        sums = torch.linalg.vector_norm(down, 1, dim=1).clamp_min_(1e-30)
        return (up * sums).half(), (down / sums[:, None]).half()

    def add_to_linear(self, out: Tensor, x: Tensor) -> Tensor:
        """Add the plain LoRAs' share to the unpatched weight's output, as `x @ down.T @ up.T`."""
        # A narrower dtype than the input's is not used, because the input may not fit in it.
        if self.patch_dtype == torch.float32:
            x = x.float()
        for offset, loras in self.loras_by_offset.items():
            up, down = self._factors(loras, x.device, x.dtype)
            low_rank = functional.linear(_narrow(x, offset, 1), down)
            if offset is None and x.dtype == out.dtype:
                rows, rank = up.shape
                out.view(-1, rows).addmm_(low_rank.reshape(-1, rank), up.T)
            else:
                _narrow(out, offset, 0).add_(functional.linear(low_rank, up))
        return out

    def add_to_embedding(self, out: Tensor, ids: Tensor) -> Tensor:
        """Add the plain LoRAs' share to `out`, which is the embedding's rows `ids`.

        The share is computed on the device where the embedding lies.
        """
        for offset, loras in self.loras_by_offset.items():
            for lora in loras:
                up, down = (self.copies.get(f, ids.device).flatten(1) for f in lora[:2])
                rows, scale = ids, torch.full((len(ids), 1), lora.scale, device=ids.device)
                if offset and offset[0] == 0:
                    rows = (ids - offset[1]).clamp(0, len(up) - 1)
                    scale *= (rows + offset[1] == ids)[:, None]
                share = (up.index_select(0, rows).float() * scale) @ down.float()
                _narrow(out, offset, 1).add_(share.to(out.device))
        return out

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightPatches:
        return self  # torch.compile copies a tensor's parameters and then compares them.
