"""Compiles, loads and launches a kernel: through NVRTC on NVIDIA, and hipRTC on AMD."""

from __future__ import annotations

import contextlib
import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch

from ..once import Once
from .gpu_libraries import CLibrary, GpuDriver


class Vendor(ABC):
    """What CUDA and HIP do alike, under names that differ mostly in their prefix."""

    launch_function: str

    def __init__(self, compiler: CLibrary, driver: GpuDriver) -> None:
        self.compiler, self.driver = compiler, driver

    @abstractmethod
    def compile_for(self, source: str, device: torch.device) -> bytes: ...

    @abstractmethod
    def current(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """Return a context in which this thread's calls to the driver go to the device."""

    def compile(self, source: str, target: str, result: str) -> bytes:
        """Compile for the GPU that the option `target` names, and fetch code of kind `result`."""
        compiler, program, size = self.compiler, c_void_p(), c_size_t()

        def fetch(what: str) -> bytes:
            compiler.call(f"Get{what}Size", program, byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            compiler.call(f"Get{what}", program, buffer)
            return buffer.raw

        compiler.call("CreateProgram", byref(program), source.encode(), b"lazygguf", 0, None, None)
        try:
            options = (c_char_p * 2)(target.encode(), b"-std=c++17")
            if status := compiler.status("CompileProgram", program, len(options), options):
                log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise RuntimeError(f"{compiler.prefix} error {status}: {log}")
            return fetch(result)
        finally:
            compiler.call("DestroyProgram", byref(program))

    def load(self, source: str, names: Sequence[str], device: torch.device) -> dict[str, c_void_p]:
        """Compile and load the named kernels, which stay on the device until the process ends."""
        image, module = self.compile_for(source, device), c_void_p()
        kernels = {name: c_void_p() for name in names}
        with self.current(device):
            self.driver.call("ModuleLoadData", byref(module), image)
            for name, kernel in kernels.items():
                self.driver.call("ModuleGetFunction", byref(kernel), module, name.encode())
        return kernels

    def launch(
        self, kernel: c_void_p, device: torch.device, blocks: int, threads: int, *arguments: int
    ) -> None:
        """Queue a kernel on torch's current stream. Each of its arguments has 64 bits."""
        values = (c_uint64 * len(arguments))(*arguments)
        first = ctypes.addressof(values)
        pointers = (c_void_p * len(arguments))(*range(first, first + 8 * len(arguments), 8))
        stream = c_void_p(torch.get_device_module(device).current_stream(device).cuda_stream)
        grid, block, shared_bytes = (blocks, 1, 1), (threads, 1, 1), 0
        with self.current(device):
            self.driver.call(
                self.launch_function, kernel, *grid, *block, shared_bytes, stream, pointers, None
            )


class Nvidia(Vendor):
    launch_function = "LaunchKernel"

    def __init__(self, compiler: CLibrary, driver: GpuDriver) -> None:
        super().__init__(compiler, driver)
        self._context = Once(self._primary_context)

    def compile_for(self, source: str, device: torch.device) -> bytes:
        card = torch.get_device_module(device).get_device_properties(device)
        return self.compile_for_capability(source, 10 * card.major + card.minor)

    def compile_for_capability(self, source: str, capability: int) -> bytes:
        """Compile to machine code, or to PTX for a card that is newer than NVRTC.

        ZLUDA's NVRTC lists no architectures, and makes only PTX.
        """
        count = c_int()
        if self.compiler.status("GetNumSupportedArchs", byref(count)):
            return self.compile(source, f"--gpu-architecture=compute_{capability}", "PTX")
        known = (c_int * count.value)()
        self.compiler.call("GetSupportedArchs", known)
        older = [arch for arch in known if arch < capability]
        if older and capability not in known:
            return self.compile(source, f"--gpu-architecture=compute_{max(older)}", "PTX")
        return self.compile(source, f"--gpu-architecture=sm_{capability}", "CUBIN")

    def _primary_context(self, index: int) -> c_void_p:
        """Return the context that torch uses too."""
        handle, context = c_int(), c_void_p()
        self.driver.call("DeviceGet", byref(handle), index)
        self.driver.call("DevicePrimaryCtxRetain", byref(context), handle)
        return context

    @contextlib.contextmanager
    def current(self, device: torch.device) -> Iterator[None]:
        # torch.cuda.device would not do: a thread that has launched nothing yet has no context.
        self.driver.call("CtxPushCurrent_v2", self._context(device.index))
        try:
            yield
        finally:
            self.driver.call("CtxPopCurrent_v2", byref(c_void_p()))


class Amd(Vendor):
    launch_function = "ModuleLaunchKernel"

    def compile_for(self, source: str, device: torch.device) -> bytes:
        card = torch.get_device_module(device).get_device_properties(device)
        return self.compile(source, f"--offload-arch={card.gcnArchName}", "Code")

    def current(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        return torch.get_device_module(device).device(device)
