"""Runs a tiny packed layer under our patcher, and its dense twin under ComfyUI's own.

That finds a patcher which has all the names that we rely on, and behaves otherwise. Each check
returns what is wrong, or None.
"""

from __future__ import annotations

import contextlib
import logging
import pkgutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

import comfy.lora
import comfy.ops
import torch
from comfy.model_patcher import ModelPatcher
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from torch.nn import Parameter, Sequential

from ...dequant import dequantize_tensor
from ...errors import SAID_ONCE
from ...quant.samples import random_rows
from ...quant.tensor import GGMLTensor
from ..feature import both_versions, error_summary, may_be_a_change
from ..layers import GGMLOps
from .lora import plain_lora

logger = logging.getLogger("lazygguf")

AsPacked = Callable[[ModelPatcher], ModelPatcher]
# Given a patcher and whether to offload too, yield each step's name and the layer's output.
Steps = Callable[[ModelPatcher, bool], Iterator[tuple[str, Tensor]]]

_CPU, _KEY = torch.device("cpu"), "0.weight"
_ROWS, _WIDTH, _RANK = 8, 32, 4
_PLENTY = 1 << 30

# No kernel is compiled for this dtype.
_DTYPE = torch.float64


def _values(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _lora(seed: int) -> dict[str, Any]:
    tensors = {
        "layer.lora_up.weight": _values(seed, _ROWS, _RANK),
        "layer.lora_down.weight": _values(seed + 1, _RANK, _WIDTH),
        "layer.alpha": torch.tensor(3.0),
    }
    return comfy.lora.load_lora(tensors, {"layer": _KEY})


def _are_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= 1e-4 * expected.norm())


def _patcher(is_packed: bool) -> ModelPatcher:
    data = torch.from_numpy(random_rows(Type.Q8_0, _ROWS, _WIDTH))
    weight = GGMLTensor.pack(data, Type.Q8_0, (_ROWS, _WIDTH))
    if is_packed:
        layer = GGMLOps.Linear(_WIDTH, _ROWS, bias=False, dtype=_DTYPE)
        layer.load_state_dict({"weight": weight})
    else:
        layer = comfy.ops.manual_cast.Linear(_WIDTH, _ROWS, bias=False, dtype=_DTYPE)
        layer.weight = Parameter(dequantize_tensor(weight, _DTYPE), requires_grad=False)
    # ComfyUI drops the cached hooks of a model of one key. Another dtype makes it cast the layer.
    layer.bias = Parameter(torch.zeros(_ROWS, dtype=torch.float32), requires_grad=False)
    return ModelPatcher(Sequential(layer), load_device=_CPU, offload_device=_CPU)


def _clone(patcher: ModelPatcher) -> ModelPatcher:
    clone = patcher.clone()
    clone.pin_weight_to_device = lambda key: None  # CUDA pins whole pages, which others may share.
    return clone


def _run(patcher: ModelPatcher) -> Tensor:
    return patcher.model(_values(0, 2, _WIDTH).to(_DTYPE))


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """Keep ComfyUI's lines about loading these models out of the log."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logging.root.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        logging.root.removeFilter(is_of_another_thread)


@torch.inference_mode()
def _compare(steps: Steps, as_packed: AsPacked, has_patches: bool = True) -> str | None:
    """Compare our layer with the resident twin. With patches, ours is offloaded too.

    The twin is not offloaded, because some releases of ComfyUI then patch it wrongly themselves.
    If even the twin cannot be run, patches are refused. A model without any still runs.
    """
    with _unlogged():
        try:
            expected = dict(steps(_patcher(is_packed=False), False))
        except Exception as error:
            if not may_be_a_change(error):
                raise
            why = f"ComfyUI's patcher could not be checked ({error_summary(error)})"
            if has_patches:
                return why
            message = "lazygguf: %s, so LoRAs may be refused. %s."
            logger.warning(message, why, both_versions(), extra=SAID_ONCE)
            return None
        for step, found in steps(as_packed(_patcher(is_packed=True)), has_patches):
            if not _are_close(found, expected[step]):
                return f"a packed layer differs from a dense one {step}"
    return None


def _loading(
    base: ModelPatcher, offload: bool, strength: float = 0
) -> Iterator[tuple[str, Tensor]]:
    """Load, evict and unload a clone, with a LoRA if `strength` is not 0."""
    patcher, step = _clone(base), f"with a LoRA at {strength}" if strength else "without patches"
    if strength:
        patcher.add_patches(_lora(1), strength)
    patcher.partially_load(_CPU, _PLENTY)
    yield step, _run(patcher)
    if offload:
        patcher.partially_unload(_CPU, _PLENTY)
        yield step, _run(patcher)
        patcher.detach()
        patcher.partially_load(_CPU, 1)
        yield step, _run(patcher)


def _changing_loras(base: ModelPatcher, offload: bool) -> Iterator[tuple[str, Tensor]]:
    for strength, is_offloaded in ((0.5, False), (-2, offload), (0.5, offload), (0, offload)):
        yield from _loading(base, is_offloaded, strength)


def _changing_hooks(base: ModelPatcher, offload: bool) -> Iterator[tuple[str, Tensor]]:
    hooks, patcher, groups = pkgutil.resolve_name("comfy.hooks"), _clone(base), []
    patcher.add_patches(_lora(1), 0.5)
    for seed in (3, 5):
        hook, group = hooks.WeightHook(), hooks.HookGroup()
        patcher.add_hook_patches(hook, _lora(seed), 0.7)
        group.add(hook)
        groups.append(group)
    patcher.partially_load(_CPU, 1 if offload else _PLENTY)
    # The second time, ComfyUI takes a group's weights from its cache.
    for number, group in enumerate([*groups, *groups, None], 1):
        patcher.apply_hooks(group)
        yield f"after change {number} of its hooks", _run(patcher)


def loading(as_packed: AsPacked) -> str | None:
    return _compare(_loading, as_packed, has_patches=False)


def patches(as_packed: AsPacked) -> str | None:
    return _compare(_changing_loras, as_packed)


def hooks(as_packed: AsPacked) -> str | None:
    return _compare(_changing_hooks, as_packed)


@torch.inference_mode()
def low_rank() -> str | None:
    """Compare our reading of a plain LoRA with what ComfyUI's `calculate_weight` adds."""
    patch, weight = (0.5, _lora(1)[_KEY], 1.0, None, None), _values(3, _ROWS, _WIDTH)
    lora = plain_lora(patch, weight.shape)
    expected = comfy.lora.calculate_weight([patch], weight.clone(), _KEY)
    if lora is None or not _are_close(weight + lora.scale * lora.up @ lora.down, expected):
        return "a plain LoRA is not scale * up @ down"
    return None
