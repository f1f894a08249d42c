"""The compiled backends, best first. After them comes torch, on every device."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

import torch
from torch.torch_version import TorchVersion

from ..once import Once
from . import gpu_libraries, metal_kernels
from .gpu_vendors import Amd, Nvidia
from .interface import Backend, Kernels, NotInstalled
from .rtc_kernels import RtcKernels


def _require(package: str) -> ModuleType:
    if importlib.util.find_spec(package) is None:
        raise NotInstalled(f"{package} is not installed")
    return importlib.import_module(package)


def _llvm() -> Kernels:
    _require("llvmlite")
    from . import llvm_kernels

    return llvm_kernels


def _triton() -> Kernels:
    version = _require("triton").__version__
    if TorchVersion(version) < "3.3.0.dev0":  # Those before it refuse a function as a constexpr.
        raise NotInstalled(f"Triton {version} is older than 3.3")
    from . import triton_kernels

    return triton_kernels


@Once
def _nvrtc() -> Kernels:
    if not torch.version.cuda:
        raise NotInstalled("this torch is not built for CUDA")
    return RtcKernels(Nvidia(gpu_libraries.nvrtc(), gpu_libraries.cuda_driver()))


@Once
def _hiprtc() -> Kernels:
    if not torch.version.hip:
        raise NotInstalled("this torch is not built for ROCm")
    return RtcKernels(Amd(gpu_libraries.hiprtc(), gpu_libraries.hip_runtime()))


def _metal() -> Kernels:
    if not hasattr(torch.mps, "compile_shader"):
        raise NotInstalled("Metal kernels need torch 2.7")
    return metal_kernels


# ROCm's devices call themselves cuda too. Triton stays above the generated kernels until a GPU has
# shown them to be as fast: benchmarks/gpu.py times both.
BACKENDS: list[Backend] = [
    Backend("llvm", "cpu", _llvm, (torch.float32,)),
    Backend("triton", "cuda", _triton),
    Backend("nvrtc", "cuda", _nvrtc),
    Backend("hiprtc", "cuda", _hiprtc),
    Backend("metal", "mps", _metal),
]
