"""Finds the run-time compiler and the driver that torch itself uses. No toolkit is needed."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch


class CLibrary:
    """A C library whose functions return 0 for success, and have their vendor's prefix.

    Every argument is passed as a ctypes value, but for C ints, strings and null pointers.
    """

    def __init__(self, functions: Any, prefix: str) -> None:
        self.functions, self.prefix = functions, prefix

    def status(self, name: str, *arguments: Any) -> int:
        return getattr(self.functions, self.prefix + name)(*arguments)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.status(name, *arguments):
            raise self.error(name, status)

    def error(self, name: str, status: int) -> Exception:
        return RuntimeError(f"{self.prefix}{name} returned error {status}")


class GpuDriver(CLibrary):
    def error(self, name: str, status: int) -> Exception:
        if self.prefix == "hip":  # HIP remembers the error, and torch's next launch would raise it.
            self.status("GetLastError")
        if status == 2:  # This is CUDA_ERROR_OUT_OF_MEMORY, and hipErrorOutOfMemory too.
            return torch.OutOfMemoryError(f"{self.prefix}{name}: the GPU is out of memory")
        return super().error(name, status)


def _shipped(pattern: str) -> list[str]:
    """Find files in torch's `lib`, and in the `nvidia` packages that its Linux wheels require."""
    folders = [Path(torch.__file__).parent / "lib"]
    if nvidia := importlib.util.find_spec("nvidia"):
        for root in nvidia.submodule_search_locations or ():
            folders += sorted(Path(root).glob("*/lib"))
    return [str(path) for folder in folders for path in sorted(folder.glob(pattern))]


def _open(name: str) -> ctypes.CDLL:
    """Load the library that torch ships, or else the system's, as under conda."""
    return ctypes.CDLL(next(iter(_shipped(name)), name))


def nvrtc_names(cuda_version: str, platform: str) -> tuple[str, str]:
    """Return NVRTC's file name, and a pattern for the library that it opens as it compiles."""
    major = cuda_version.partition(".")[0]
    if platform == "win32":
        version = "112" if major == "11" else f"{major}0"
        return f"nvrtc64_{version}_0.dll", f"nvrtc-builtins64_{major}*.dll"
    version = "11.2" if major == "11" else major
    return f"libnvrtc.so.{version}", f"libnvrtc-builtins.so.{major}.*"


def hip_names(hip_version: str, platform: str) -> dict[str, str]:
    major, minor = map(int, hip_version.split(".")[:2])
    if platform == "win32":
        return {"hiprtc": f"hiprtc{major:02}{minor:02}.dll", "amdhip64": f"amdhip64_{major}.dll"}
    return {"hiprtc": "libhiprtc.so", "amdhip64": "libamdhip64.so"}


def nvrtc() -> CLibrary:
    name, builtins = nvrtc_names(str(torch.version.cuda), sys.platform)
    for path in _shipped(builtins):  # NVRTC opens it by name, which works once it is loaded.
        ctypes.CDLL(path)
    return CLibrary(_open(name), "nvrtc")


def cuda_driver() -> GpuDriver:
    return GpuDriver(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), "cu")


def _rocm_library(name: str) -> ctypes.CDLL:
    if importlib.util.find_spec("rocm_sdk"):  # AMD's own wheels keep ROCm in packages.
        return ctypes.CDLL(str(importlib.import_module("rocm_sdk").find_libraries(name)[0]))
    return _open(hip_names(str(torch.version.hip), sys.platform)[name])


def hiprtc() -> CLibrary:
    return CLibrary(_rocm_library("hiprtc"), "hiprtc")


def hip_runtime() -> GpuDriver:
    return GpuDriver(_rocm_library("amdhip64"), "hip")
