"""One weight's LoRAs and other patches, applied each time that it is used."""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple, NoReturn

import comfy.lora
import torch
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor
from torch.nn import functional

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def option_dtype(option: Any) -> torch.dtype | None:
    """None for `default` and `target`, which both mean the type that the layer computes in."""
    return option if isinstance(option, torch.dtype) else _DTYPES.get(option)


class Factors(NamedTuple):
    """All of a weight's plain LoRAs side by side: the change is `up * scale @ down`."""

    up: Tensor
    scale: Tensor
    down: Tensor


def _plain_lora(patch: Any, shape: tuple[int, ...]) -> Factors | None:
    strength, adapter, base_strength, offset, function = patch
    if type(adapter) is not LoRAAdapter or base_strength != 1 or function is not None:
        return None
    up, down, alpha, *refinements = adapter.weights
    if len(shape) != 2 or any(refinement is not None for refinement in refinements):
        return None
    up, down = up.flatten(1), down.flatten(1)
    if offset is not None:  # It patches a part, such as the K of a fused QKV.
        axis, start, length = offset
        margins = (start, shape[axis] - start - length)
        up, down = (
            (functional.pad(up, (0, 0, *margins)), down)
            if axis == 0
            else (up, functional.pad(down, margins))
        )
    if (len(up), down.shape[1]) != shape or up.shape[1] != len(down):
        return None
    scale = strength * (1.0 if alpha is None else alpha / len(down))
    return Factors(up, torch.full((len(down),), scale, dtype=torch.float32), down)


def _side_by_side(parts: list[Tensor], axis: int, device: torch.device | None) -> Tensor:
    if len(parts) == 1:
        return parts[0].to(device)
    # fp8 has no common type with anything.
    dtype = reduce(
        torch.promote_types, (p.dtype if p.element_size() > 1 else torch.bfloat16 for p in parts)
    )
    return torch.cat([part.to(device, dtype) for part in parts], axis)


class WeightPatches:
    def __init__(
        self,
        key: str,
        patches: list[Any],
        shape: tuple[int, ...],
        dtype: torch.dtype | None,
        home: torch.device | None,
    ) -> None:
        """`home` is where the factors wait between uses, if not where the LoRA was loaded."""
        self.key, self.patches, self.dtype = key, patches, dtype
        self.on_device = home is not None
        self.factors: Factors | None = None
        plain = [_plain_lora(patch, shape) for patch in patches]
        if plain and None not in plain:
            ups, scales, downs = map(list, zip(*filter(None, plain), strict=True))
            self.factors = Factors(
                _side_by_side(ups, 1, home),
                _side_by_side(scales, 0, home),
                _side_by_side(downs, 0, home),
            )

    def __call__(self, weight: Tensor) -> Tensor:
        """Patch a freshly dequantized weight."""
        dtype = self.dtype or weight.dtype
        return comfy.lora.calculate_weight(
            self.patches, weight.to(dtype), self.key, intermediate_dtype=dtype
        ).to(weight.dtype)

    def add_to(self, out: Tensor, x: Tensor) -> Tensor:
        """Add the plain LoRAs' share to the base weight's output, by two thin products."""
        assert self.factors is not None
        dtype, early = self.dtype or x.dtype, x.is_cuda
        up, scale, down = (factor.to(x.device, non_blocking=early) for factor in self.factors)
        thin = (functional.linear(x.to(dtype), down.to(dtype)) * scale).to(dtype)
        if dtype != out.dtype or out.requires_grad:
            return out + functional.linear(thin, up.to(dtype)).to(out.dtype)
        out.view(-1, len(up)).addmm_(thin.reshape(-1, len(down)), up.to(dtype).T)
        return out

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightPatches:
        return self  # torch.compile copies a tensor's parameters and then compares them.


class _PendingPatches(WeightPatches):
    def __call__(self, weight: Tensor) -> NoReturn:
        raise RuntimeError(
            "A GGUF weight was patched outside ComfyUI's model loading, so its LoRA is unknown. "
            "Remove the node that changes the order of patching."
        )


# Stands between the host's patching a weight and its calling us back at the end of that load.
PATCHES_PENDING = _PendingPatches("", [], (), None, None)
