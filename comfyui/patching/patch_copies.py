"""Where the tensors of a layer's patches are kept: with its weight.

Beside a resident weight they are resident. For an offloaded one they are pinned, and sent for each
call on the stream that brought the weight.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import comfy.model_management
import psutil
import torch
from torch import Tensor
from torch.nn import Parameter

from .. import host

_CPU = torch.device("cpu")

# Pinning leaves this much RAM free, as the dynamic patcher's own pinning does.
_SPARE_RAM = 2 << 30


def has_room_to_pin(nbytes: int) -> bool:
    management = comfy.model_management
    return (
        host.PINNING.works()
        and management.TOTAL_PINNED_MEMORY + nbytes <= management.MAX_PINNED_MEMORY
        and nbytes + _SPARE_RAM <= psutil.virtual_memory().available
    )


def pin(tensor: Tensor) -> bool:
    # ComfyUI 0.8.0 pins a parameter, but not a plain tensor.
    return comfy.model_management.pin_memory(Parameter(tensor, requires_grad=False))


class _PinnedCopy:
    """A pinned copy of a patch's tensor, or the tensor itself if it cannot be pinned.

    A LoRA's own tensors are not pinned: they lie in its file's map, and other models may share
    them.
    """

    def __init__(self, source: Tensor) -> None:
        self.tensor = source
        if source.is_cpu and has_room_to_pin(source.nbytes):
            copy = source.clone(memory_format=torch.contiguous_format)
            if pin(copy):
                self.tensor = copy
                weakref.finalize(self, comfy.model_management.unpin_memory, copy).atexit = False


class PatchCopies:
    """The copies of one layer's patch tensors, by the `id` of the tensor that each was made from.

    They outlast a change of strength or of hooks, which brings new patches over the same tensors.
    """

    def __init__(self) -> None:
        self.device = _CPU
        self._sources: dict[int, Tensor] = {}
        self._resident: dict[int, Tensor] = {}
        self._pinned: dict[int, _PinnedCopy] = {}
        self._stream: Any = None
        self._sent: list[Tensor] = []

    @property
    def resident_bytes(self) -> int:
        return sum(copy.nbytes for copy in self._resident.values())

    def hold(self, sources: Iterable[Tensor]) -> None:
        """Make `sources` the tensors to keep copies of, and free the copies of all others."""
        self._sources = held = {id(source): source for source in sources}
        self._resident = {key: copy for key, copy in self._resident.items() if key in held}
        self._pinned = {key: copy for key, copy in self._pinned.items() if key in held}

    def move_to(self, device: torch.device) -> None:
        """Keep a resident copy of each tensor on `device`, or none if that is the CPU."""
        if device != self.device:
            self.device, self._resident, self._pinned = device, {}, {}
        if device.type != "cpu" and len(self._resident) < len(self._sources):
            with host.outside_allocation_graph():
                for key in self._sources.keys() - self._resident.keys():
                    self._resident[key] = self._sources[key].to(device)

    def use_stream(self, stream: Any) -> None:
        """Send on this offload stream of ComfyUI's, until `end_call`."""
        self._stream = stream

    def end_call(self, device: torch.device) -> None:
        """Free what was sent for the call, once the stream has been told to wait for its readers.

        cudaMallocAsync frees on the stream that allocated, and may at once give that memory to
        another. `uncast_bias_weight` is no help: under dynamic VRAM it does not always wait.
        """
        if self._sent:
            self._stream.wait_stream(comfy.model_management.current_stream(device))
            self._sent = []
        self._stream = None

    def get(self, source: Tensor, device: torch.device) -> Tensor:
        """Return `source` on `device`: itself, its resident copy, or a copy sent for this call."""
        key, management = id(source), comfy.model_management
        nearest = self._resident.get(key, source)
        if nearest.device == device:
            return nearest
        if source.device == device:
            return source
        if nearest is source and key in self._sources:
            if key not in self._pinned:
                self._pinned[key] = _PinnedCopy(source)
            nearest = self._pinned[key].tensor
        non_blocking = device.type != "cpu" and management.device_supports_non_blocking(device)
        sent = management.cast_to(nearest, None, device, non_blocking, stream=self._stream)
        if self._stream is not None:
            management.sync_stream(device, self._stream)
            self._sent.append(sent)
        return sent
