"""One weight's LoRAs and other patches, applied each time that it is used."""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple, NoReturn, cast

import comfy.lora
import torch
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor
from torch.nn import functional

from ..quant.tensor import params_of

# A value of the nodes' `dequant_dtype` or `patch_dtype`. Other packs set real dtypes too.
DtypeOption = str | torch.dtype | None

# An entry of `ModelPatcher.patches[key]`: strength, adapter, strength_model, offset and function.
Patch = tuple[Any, ...]

_DTYPES: dict[DtypeOption, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


def option_dtype(option: DtypeOption) -> torch.dtype | None:
    """None for `default` and `target`, which both mean the dtype that the layer computes in."""
    return option if isinstance(option, torch.dtype) else _DTYPES.get(option)


class LoRAFactors(NamedTuple):
    """All of a weight's plain LoRAs side by side: the change is `up * scale @ down`."""

    up: Tensor
    scale: Tensor
    down: Tensor


def _plain_lora(patch: Patch, shape: tuple[int, ...]) -> LoRAFactors | None:
    """The factors, if `comfy.lora.calculate_weight` would only add their product. Else None."""
    strength, adapter, strength_model, offset, function = patch
    if type(adapter) is not LoRAAdapter or strength_model != 1 or function is not None:
        return None
    # The rest are a LoCon's middle, a DoRA's scale and a change of shape.
    up, down, alpha, *extras = adapter.weights
    if len(shape) != 2 or any(extra is not None for extra in extras):
        return None
    up, down = up.flatten(1), down.flatten(1)
    if offset is not None:  # It patches a part, such as the K of a fused QKV.
        axis, start, length = offset
        margins = (start, shape[axis] - start - length)
        if axis == 0:
            up = functional.pad(up, (0, 0, *margins))
        else:
            down = functional.pad(down, margins)
    if (len(up), down.shape[1]) != shape or up.shape[1] != len(down):
        return None
    scale = strength * (1.0 if alpha is None else alpha / len(down))
    return LoRAFactors(up, torch.full((len(down),), scale, dtype=torch.float32), down)


def _side_by_side(parts: list[Tensor], axis: int, device: torch.device | None) -> Tensor:
    if len(parts) == 1:
        return parts[0].to(device)
    # torch cannot promote fp8 to a dtype in common with any other.
    dtypes = [part.dtype if part.element_size() > 1 else torch.bfloat16 for part in parts]
    dtype = reduce(torch.promote_types, dtypes)
    return torch.cat([part.to(device, dtype) for part in parts], axis)


class WeightPatches:
    """The patches of one packed weight. `factors` is None unless all of them are plain LoRAs."""

    def __init__(
        self,
        key: str,
        patches: list[Patch],
        shape: tuple[int, ...],
        dtype: torch.dtype | None,
        storage_device: torch.device | None,
    ) -> None:
        """The factors are kept on `storage_device`, or for None where the LoRA was loaded."""
        self.key, self.patches, self.dtype = key, patches, dtype
        self.on_device = storage_device is not None
        self.factors: LoRAFactors | None = None
        plain = [_plain_lora(patch, shape) for patch in patches]
        if plain and None not in plain:
            ups, scales, downs = map(list, zip(*filter(None, plain), strict=True))
            self.factors = LoRAFactors(
                _side_by_side(ups, 1, storage_device),
                _side_by_side(scales, 0, storage_device),
                _side_by_side(downs, 0, storage_device),
            )

    def __call__(self, weight: Tensor) -> Tensor:
        """Patch a freshly dequantized weight."""
        dtype = self.dtype or weight.dtype
        return comfy.lora.calculate_weight(
            self.patches, weight.to(dtype), self.key, intermediate_dtype=dtype
        ).to(weight.dtype)

    def add_to(self, out: Tensor, x: Tensor) -> Tensor:
        """Add the plain LoRAs' share to the base weight's output, as (x @ down.T) @ up.T."""
        assert self.factors is not None
        dtype, non_blocking = self.dtype or x.dtype, x.is_cuda
        up, scale, down = (
            factor.to(x.device, non_blocking=non_blocking) for factor in self.factors
        )
        low_rank = (functional.linear(x.to(dtype), down.to(dtype)) * scale).to(dtype)
        if dtype != out.dtype or out.requires_grad:
            return out + functional.linear(low_rank, up.to(dtype)).to(out.dtype)
        out.view(-1, len(up)).addmm_(low_rank.reshape(-1, len(down)), up.to(dtype).T)
        return out

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightPatches:
        return self  # torch.compile copies a tensor's parameters and then compares them.


def patches_of(weight: Tensor) -> WeightPatches | None:
    # The type is quoted because torch.compile in torch 2.5 cannot trace a union of classes.
    return cast("WeightPatches | None", params_of(weight).patches)


class _PendingPatches(WeightPatches):
    def __call__(self, weight: Tensor) -> NoReturn:
        raise RuntimeError(
            "A GGUF weight was patched outside ComfyUI's model loading, so its LoRA is unknown. "
            "Remove the node that changes the order of patching."
        )


# A weight has this from `ModelPatcher.patch_weight_to_device` until that load's ON_LOAD callback.
PATCHES_PENDING = _PendingPatches("", [], (), None, None)
