"""Two operators that torch.compile cannot see into.

A whole packed Linear is one of them. So the graph knows nothing of the layer's patches or of where
its weight lies, and no LoRA, strength or hook makes another graph.

The other patches a weight that compiled code reads for itself. If that were traced, ComfyUI's
`calculate_weight` would fail on torch's fake tensors, log the error and leave the LoRA out.
"""

from __future__ import annotations

import uuid
import weakref
from typing import Any

import torch
from torch import Tensor

from ...quant.dispatch import NAMESPACE

_OBJECTS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def handle_for(owner: object) -> int:
    """Return a new number by which a compiled graph can refer to `owner`.

    torch keeps graphs on disk, so no process may use a number again.
    """
    handle = uuid.uuid4().int % (1 << 62)
    _OBJECTS[handle] = owner
    return handle


def _run_layer(x: Tensor, handle: Tensor, out_features: int) -> Tensor:
    """Run the Linear that has this handle.

    As a tensor the handle is an input of the graph, so blocks of one shape share one graph.
    """
    return _OBJECTS[int(handle)].run(x).to(x.dtype).contiguous()


def _merge_patches(weight: Tensor, handle: Tensor) -> Tensor:
    return _OBJECTS[int(handle)].calculate_weight(weight.clone()).contiguous()


# A CUDA graph would replay weights and patches that have since moved. A handle on the CPU rules one
# out, but a torch that can capture parts of a graph must be told.
_OPTIONS: dict[str, Any] = {"mutates_args": ()}
if hasattr(torch.Tag, "cudagraph_unsafe"):
    _OPTIONS["tags"] = (torch.Tag.cudagraph_unsafe,)

run_layer = torch.library.custom_op(f"{NAMESPACE}::run_layer", _run_layer, **_OPTIONS)
run_layer.register_fake(lambda x, handle, out_features: x.new_empty(*x.shape[:-1], out_features))
merge_patches = torch.library.custom_op(f"{NAMESPACE}::merge_patches", _merge_patches, **_OPTIONS)
merge_patches.register_fake(lambda weight, handle: weight.new_empty(weight.shape))
