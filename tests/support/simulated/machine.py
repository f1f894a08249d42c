"""Points the real ComfyUI at the simulated device, in each of its memory modes.

Only what lies below ComfyUI is replaced: CUDA's streams and pinning, and comfy-aimdo's allocator.
"""

import ctypes
import os
from pathlib import Path
from typing import ClassVar

import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import pytest
import torch
from comfy.cli_args import args

from ..versions import comfyui_lacks
from .device import DEVICE, STATE, over, under
from .streams import ORDER, Stream

LEGACY_MODES = ("full", "highvram", "partial", "novram")
DYNAMIC_MODES = ("dynamic", "dynamic-evicted", "dynamic-fast-disk")
MODES = (*LEGACY_MODES, *DYNAMIC_MODES)
RESIDENT_MODES = ("full", "highvram", "dynamic", "dynamic-fast-disk")
PLENTY = 1 << 40


def in_modes(*modes):
    return pytest.mark.parametrize("mode", modes)


def _is_writable(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return "w" in permissions
    return False


class Cudart:
    """As CUDA does, it refuses to pin read-only memory, or the same memory twice."""

    def __init__(self):
        self.refusals = 0

    def cudaHostRegister(self, address, size, flags):
        overlaps = any(a < address + size and address < a + n for a, n in STATE.pinned.items())
        if overlaps or not _is_writable(address):
            self.refusals += 1
            return 1
        STATE.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        return 0 if STATE.pinned.pop(address, None) else 1


class Vbar:
    """comfy-aimdo's ModelVBAR: address space for a model, which gets memory when it faults."""

    def __init__(self, machine):
        self.machine, self.end, self.resident, self.faults = machine, 0, {}, 0

    def prioritize(self):
        pass

    def alloc(self, size):
        self.end += size
        return self, self.end - size, size

    def loaded_size(self):
        return sum(len(tensor) for tensor, _ in self.resident.values())

    def fault(self, address, size):
        if address not in self.resident:
            if self.loaded_size() + size > self.machine.vbar_budget:
                return None
            self.faults += 1
            self.resident[address] = (
                torch.empty(size, dtype=torch.uint8, device=DEVICE),
                self.faults,
            )
        self.machine.vbar_pins += 1
        return bytes(str(self.resident[address][1]).zfill(8), "ascii")

    def unpin(self, address, size):
        self.machine.vbar_pins -= 1

    def tensor(self, address, size):
        return self.resident[address][0]

    def free_memory(self, wanted):
        freed = 0
        while self.resident and freed < wanted:
            tensor, _ = self.resident.pop(max(self.resident))
            under(tensor).fill_(255)  # A stale view now reads NaN.
            STATE.held -= len(tensor)
            tensor.untyped_storage().allocation.nbytes = 0
            freed += len(tensor)
        return freed


class VramBuffer:
    """Reserved address space, which gets memory as far as it has been used."""

    def __init__(self, *_):
        self.memory, self.used = over(torch.empty(1 << 28, dtype=torch.uint8), counted=False), 0

    def size(self):
        return self.used

    def get(self, size, offset=0):
        STATE.hold(max(0, size + offset - self.used))
        self.used = max(self.used, size + offset)
        return self, offset, size

    def tensor(self, offset, size):
        return self.memory[offset : offset + size]

    def __del__(self):
        STATE.held -= self.used


class ModelMMAP:
    """A file that aimdo has opened. Only through such a handle does Windows read in parallel."""

    handles: ClassVar = set()

    def __init__(self, path):
        self.handle = os.open(path, os.O_RDONLY)
        self.handles.add(self.handle)

    def get_file_handle(self):
        return self.handle

    def __del__(self):
        self.handles.remove(self.handle)
        os.close(self.handle)


def _read_file(file, offset, size, address):
    handle = file if isinstance(file, int) else file.fileno()
    STATE.counts.read_from_file += size
    STATE.counts.read_by_one_thread += 0 if handle in ModelMMAP.handles else size
    ctypes.memmove(address, os.pread(handle, size, offset), size)


def read_file_to_device(file, offset, size, stream, address, device, mark_cold=True):
    _read_file(file, offset, size, address)
    STATE.counts.uploaded += size


class HostBuffer:
    def __init__(self, size, prewarm=0, max_grow_size=0):
        self.size, self.memory = 0, torch.empty(max_grow_size + (4 << 20), dtype=torch.uint8)

    def get_raw_address(self):
        return self.memory.data_ptr()

    def extend(self, size, register):
        self.size += size

    def truncate(self, size, do_unregister):
        self.size = size
        STATE.pinned.pop(self.get_raw_address() + size, None)

    def read_file_slice(self, file, file_offset, size, offset, stream, device_ptr, device):
        _read_file(file, file_offset, size, self.get_raw_address() + offset)
        if device_ptr:
            ctypes.memmove(device_ptr, self.get_raw_address() + offset, size)
            STATE.counts.uploaded += size


class Machine:
    """A computer with the simulated device, for the length of one test."""

    def __init__(self, mode, monkeypatch):
        self.mode, self.monkeypatch, self.is_dynamic = mode, monkeypatch, mode in DYNAMIC_MODES
        if self.is_dynamic and not hasattr(comfy.model_patcher, "ModelPatcherDynamic"):
            comfyui_lacks("ModelPatcherDynamic")
        self.cudart, self.vram, self.vbar_pins = Cudart(), PLENTY, 0
        self.vbar_budget = 0 if mode == "dynamic-evicted" else PLENTY
        self.baseline = STATE.held
        self._add_device()
        if self.is_dynamic:
            self._add_aimdo()

    @property
    def held(self):
        return STATE.held - self.baseline

    @property
    def keeps_weights(self):
        return self.mode in RESIDENT_MODES

    def fit(self, patcher):
        """In the partial mode, leave room for about half of this model."""
        if self.mode == "partial":
            self.vram = self.held + patcher.model_size() // 2
        return patcher

    def stream_tiny_layers(self):
        """The dynamic patcher does not stream layers of up to 16 KiB, as a fixture's are."""
        size_of = management.module_size

        def size(module):
            is_matrix = isinstance(module, torch.nn.Linear | torch.nn.Embedding)
            return max(size_of(module), 16385 * is_matrix)

        if self.is_dynamic:
            self.monkeypatch.setattr(management, "module_size", size)

    def _set(self, owner, **values):
        for name, value in values.items():
            self.monkeypatch.setattr(owner, name, value, raising=False)

    def _add_device(self):
        free_ram, streams = management.get_free_memory, [Stream(), Stream()]

        def synchronize():
            for stream in (ORDER.compute, *streams):
                stream.synchronize()

        def free_memory(dev=None, torch_free_too=False):
            if dev is not None and dev.type == "cpu":
                return free_ram(dev, torch_free_too)
            # Attention asks for both, and sizes its chunks by them. That would change its rounding.
            return (PLENTY, 0) if torch_free_too else self.vram - self.held

        states = {"novram": "NO_VRAM", "highvram": "HIGH_VRAM"}
        self._set(
            management,
            vram_state=management.VRAMState[states.get(self.mode, "NORMAL_VRAM")],
            get_torch_device=lambda: DEVICE,
            get_all_torch_devices=lambda **_: [DEVICE],
            text_encoder_device=lambda: DEVICE,
            get_free_memory=free_memory,
            get_total_memory=lambda dev=None, torch_total_too=False: self.vram,
            should_use_fp16=lambda *_, **__: False,
            should_use_bf16=lambda *_, **__: False,
            minimum_inference_memory=lambda: 0,
            extra_reserved_memory=lambda: 0,
            NUM_STREAMS=2,
            STREAMS={DEVICE: streams},
            STREAM_CAST_BUFFERS={},
            LARGEST_CASTED_WEIGHT=(None, 0),
            current_stream=lambda device: ORDER.current,
            MAX_PINNED_MEMORY=1 << 32,
            TOTAL_PINNED_MEMORY=0,
            PINNED_MEMORY={},
            soft_empty_cache=lambda *_, **__: None,
            synchronize=synchronize,
        )
        self._set(torch.cuda, cudart=lambda: self.cudart)
        self._set(torch.Tensor, is_pinned=lambda tensor: STATE.is_pinned(tensor.data_ptr()))
        self._set(STATE, pinned={})
        self._set(ORDER, races=[])

    def _add_aimdo(self):
        import comfy_aimdo.model_mmap

        self._set(comfy.memory_management, aimdo_enabled=True)
        self._set(comfy.model_patcher, CoreModelPatcher=comfy.model_patcher.ModelPatcherDynamic)
        self._set(args, fast_disk=self.mode == "dynamic-fast-disk")
        self._set(management, STREAM_AIMDO_CAST_BUFFERS={}, LARGEST_AIMDO_CASTED_WEIGHT=(None, 0))
        self._set(comfy_aimdo.model_vbar, ModelVBAR=lambda *_, **__: Vbar(self))
        self._set(comfy_aimdo.model_mmap, ModelMMAP=ModelMMAP)
        self._set(comfy_aimdo.vram_buffer, VRAMBuffer=VramBuffer)
        self._set(
            comfy_aimdo.host_buffer, HostBuffer=HostBuffer, read_file_to_device=read_file_to_device
        )
        self._set(
            comfy_aimdo.torch,
            aimdo_to_tensor=lambda place, device: place[0].tensor(*place[1:]),
            hostbuf_to_tensor=lambda buffer: buffer.memory,
        )
