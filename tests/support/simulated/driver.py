"""Stands in for NVIDIA's or AMD's driver, with the C signatures of cuda.h and hip_runtime_api.h.

The compiler in front of it is the real one. For each image that it is given, this runs the same
source compiled for the CPU.
"""

import ctypes
import functools
import tempfile
import threading
import types
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from lazygguf.quant.backends import gpu_libraries
from lazygguf.quant.backends.gpu_vendors import Amd, Nvidia
from lazygguf.quant.backends.rtc_kernels import RtcKernels

from .. import gpu_on_cpu
from .device import MODULE
from .streams import ORDER

INVALID_CONTEXT, NOT_FOUND = 201, 500
# Handles have bits above the 32nd, so one passed as a C int would not be recognised.
CONTEXT, HANDLE = 0x7C00_0000_0000, 0x7D00_0000_0000
ARGUMENT_COUNTS = {"dequantize": 3, "matmul": 6}

_OUT = POINTER(c_void_p)
_LAUNCH = (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)


class Launch(NamedTuple):
    kernel: str
    device: int
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    arguments: tuple


@functools.cache
def _for_cpu(source):
    with tempfile.TemporaryDirectory() as folder:
        library = ctypes.CDLL(gpu_on_cpu.build(source, Path(folder), *gpu_on_cpu.SHARED))
    library.launch.argtypes = (c_char_p, c_uint, c_uint, c_uint, POINTER(c_void_p))
    return library


class SimulatedGpu:
    """`kernels` is the product's own backend, over this driver."""

    _one_at_a_time = threading.Lock()

    def __init__(self, compiler):
        self.launches, self.images, self.handles = [], [], []
        self.failures = {}  # Error numbers by function.
        self.last_error = 0
        self.last_blocks_only = None
        self._thread = threading.local()
        self.is_amd = compiler.prefix == "hiprtc"
        if self.is_amd:
            vendor, prefix = Amd, "hip"
            table = {"ModuleLaunchKernel": (self._launch, *_LAUNCH), "GetLastError": (self._clear,)}
        else:
            vendor, prefix = Nvidia, "cu"
            table = {
                "LaunchKernel": (self._launch, *_LAUNCH),
                "DeviceGet": (self._device, POINTER(c_int), c_int),
                "DevicePrimaryCtxRetain": (self._retain, _OUT, c_int),
                "CtxPushCurrent_v2": (self._push, c_void_p),
                "CtxPopCurrent_v2": (self._pop, _OUT),
            }
        table["ModuleLoadData"] = (self._load, _OUT, c_void_p)
        table["ModuleGetFunction"] = (self._function, _OUT, c_void_p, c_char_p)
        functions = {
            prefix + name: CFUNCTYPE(c_int, *signature)(self._guarded(name, function))
            for name, (function, *signature) in table.items()
        }
        self.vendor = vendor(
            compiler, gpu_libraries.GpuDriver(types.SimpleNamespace(**functions), prefix)
        )
        self.kernels = RtcKernels(self.vendor)
        compile_for = self.vendor.compile_for

        def remembering(source, device):
            self._thread.image = compile_for(source, device)
            self._thread.library = _for_cpu(source)
            return self._thread.image

        self.vendor.compile_for = remembering

    def _guarded(self, name, function):
        def guarded(*arguments):
            status = self.failures.get(name) or function(*arguments) or 0
            self.last_error = status or self.last_error
            return status

        return guarded

    @property
    def contexts(self):
        """This thread's stack. As with CUDA, a new thread has none."""
        return vars(self._thread).setdefault("contexts", [])

    def _current_device(self):
        if self.is_amd:
            return MODULE.selected_index()
        return self.contexts[-1] - CONTEXT if self.contexts else None

    def _clear(self):
        self.last_error = 0

    def _device(self, out, ordinal):
        out[0] = 100 + ordinal

    def _retain(self, out, handle):
        out[0] = CONTEXT + handle - 100

    def _push(self, context):
        self.contexts.append(context)

    def _pop(self, out):
        out[0] = self.contexts.pop()

    def _new_handle(self, out, value):
        self.handles.append(value)
        out[0] = HANDLE + len(self.handles) - 1

    def _load(self, out, image):
        if self._current_device() is None:
            return INVALID_CONTEXT
        self.images.append(ctypes.string_at(image, len(self._thread.image)))
        return self._new_handle(out, (self._thread.library, self._current_device()))

    def _function(self, out, module, name):
        if name not in self.images[-1]:
            return NOT_FOUND
        return self._new_handle(out, (*self.handles[module - HANDLE], name.decode()))

    def _launch(self, function, *rest):
        *sizes, shared_bytes, stream, pointers, extra = rest
        library, device, name = self.handles[function - HANDLE]
        if self._current_device() != device or extra:
            return INVALID_CONTEXT
        values = tuple(
            c_uint64.from_address(pointers[i]).value for i in range(ARGUMENT_COUNTS[name])
        )
        for value in values:
            ORDER.use_address(value)
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        self.launches.append(Launch(name, device, grid, block, shared_bytes, stream or 0, values))
        first = max(0, grid[0] - self.last_blocks_only) if self.last_blocks_only else 0
        with self._one_at_a_time:
            library.launch(name.encode(), first, grid[0], block[0], pointers)
        return 0
