"""Merges bypass LoRAs, which ComfyUI adds to a layer's output and never to its weight."""

from __future__ import annotations

import copy
import inspect
import pkgutil
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor
from torch.nn import Module, functional

from ...errors import GGUFError, brief, is_out_of_memory
from ...families.node_names import SAVE_NODE, TITLES
from .. import host

# Where each kind of adapter has its DoRA scale, which a bypass leaves out.
_DORA_SCALE = {"lora": 4, "loha": 7, "lokr": 8, "glora": 5, "oft": 3, "boft": 3}

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TOLERANCE, _ROUNDING = 1e-3, 1e-5
_COLUMNS_AT_ONCE = 1024


def bypass_hooks(injection: Any) -> list[Any] | None:
    """Return the hooks of ComfyUI's bypass LoRA, or None for an injection of any other kind."""
    return host.BYPASS_LORAS.attempt(_hooks_in, injection)


def _hooks_in(injection: Any) -> list[Any] | None:
    if not inspect.isfunction(injection.inject):
        return None
    manager: Any = inspect.getclosurevars(injection.inject).nonlocals.get("self")
    of_comfyui = pkgutil.resolve_name("comfy.weight_adapter.bypass:BypassInjectionManager")
    return list(manager.hooks) if type(manager) is of_comfyui else None


def hooks_on(patcher: ModelPatcher) -> dict[Module, list[Any]]:
    """Return the bypass hooks of each layer, from the innermost out."""
    hooks: dict[Module, list[Any]] = {}
    for injections in patcher.injections.values():
        for hook in (hook for each in injections for hook in bypass_hooks(each) or ()):
            hooks.setdefault(hook.module, []).append(hook)
    return hooks


def _as_it_runs(hook: Any) -> Any:
    """Return a copy of the hook's adapter in float32 on the CPU, without what a bypass ignores."""
    adapter = copy.copy(hook.adapter)
    weights = [w.to("cpu", torch.float32) if torch.is_tensor(w) else w for w in adapter.weights]
    weights[_DORA_SCALE[adapter.name]] = None
    adapter.weights, adapter.multiplier = tuple(weights), hook.multiplier
    return adapter


def _run_layer(adapter: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if adapter.is_conv:
        return _CONVOLUTIONS[adapter.conv_dim](x, weight, bias, **adapter.kw_dict)
    return functional.linear(x, weight, bias)


def _probe(adapter: Any, weight: Tensor) -> Tensor:
    """Return a few random inputs for the layer."""
    shape = [4, weight.shape[1]]
    if adapter.is_conv:
        shape = [4, adapter.in_channels, *(4 * size for size in weight.shape[2:])]
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _by_unit_vectors(adapter: Any, weight: Tensor) -> Tensor:
    """Read a hooked Linear's weight off its outputs. That is slow, and right for any adapter."""
    columns, width = [], weight.shape[1]
    for numbers in torch.arange(width).split(_COLUMNS_AT_ONCE):
        units = functional.one_hot(numbers, width).float()
        columns.append(adapter.bypass_forward(lambda x: functional.linear(x, weight), units).T)
    return torch.cat(columns, dim=1)


def _merged(hook: Any, key: str, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return the weight that computes what the hooked layer does, or None if there is none."""
    adapter = _as_it_runs(hook)
    x = _probe(adapter, weight)
    ran = adapter.bypass_forward(lambda x: _run_layer(adapter, x, weight, bias), x)
    # A LoRA may be a small part of the result, so the measure is its own share.
    share = (ran - _run_layer(adapter, x, weight, bias)).norm()

    def is_right(merged: Tensor) -> bool:
        off = (_run_layer(adapter, x, merged, bias) - ran).norm()
        return bool(off <= _TOLERANCE * share + _ROUNDING * ran.norm())

    merged: Tensor = adapter.calculate_weight(
        weight.clone(), key, hook.multiplier, 1.0, None, lambda each: each, torch.float32, None
    )
    if is_right(merged):
        return merged
    if adapter.is_conv:
        return None
    merged = _by_unit_vectors(adapter, weight)
    return merged if is_right(merged) else None


def merge_bypass(hooks: list[Any], key: str, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Merge a layer's bypass LoRAs into its float32 weight, or refuse those that it cannot hold.

    ComfyUI computes an adapter in one way for a bypass and in another for a merge. So each merge
    is proved on random inputs.
    """
    found = f"the bypass LoRA on {brief(key)} could not be merged into that weight"
    remedy = "Apply it with Load LoRA, and save that model."
    for hook in hooks:
        try:
            merged = _merged(hook, key, weight, bias)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise GGUFError(TITLES[SAVE_NODE], found, remedy, brief(error)) from error
        if merged is None:
            raise GGUFError(TITLES[SAVE_NODE], found, remedy)
        weight = merged
    return weight
