"""The compiled backends, best first. After them comes torch, on every device."""

from __future__ import annotations

import importlib.util

import torch

from ..once import Once
from . import gpu_libraries, metal_kernels
from .gpu_vendors import Amd, Nvidia
from .interface import Backend, Kernels, NotInstalled
from .rtc_kernels import RtcKernels


def _llvm() -> Kernels:
    if importlib.util.find_spec("llvmlite") is None:
        raise NotInstalled("llvmlite is not installed")
    from . import llvm_kernels

    return llvm_kernels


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


# ROCm's devices call themselves cuda too.
BACKENDS: list[Backend] = [
    Backend("llvm", "cpu", _llvm, (torch.float32,)),
    Backend("nvrtc", "cuda", _nvrtc),
    Backend("hiprtc", "cuda", _hiprtc),
    Backend("metal", "mps", _metal),
]
