"""Builds the generated GPU source for the CPU, and finds the GPU compilers that need no GPU."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from lazygguf.quant.backends import gpu_libraries

SANITIZED = ("-DPROGRAM", "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
SHARED = ("-O2", "-march=native", "-shared", "-fPIC")


def build(source, folder, *options):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    (folder / "metal_stdlib").touch()
    (folder / "kernels.h").write_text(source)
    command = ["g++", "-std=c++17", "-fno-strict-aliasing", "-Wno-attributes", *options]
    command += ["-I", folder, Path(__file__).with_suffix(".cpp"), "-o", folder / "kernels"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder / "kernels"


def nvrtc():
    if not torch.version.cuda:
        pytest.skip("needs a torch built for CUDA, for its NVRTC")
    return gpu_libraries.nvrtc()


def hiprtc():
    if torch.version.hip:
        return gpu_libraries.hiprtc()
    if not os.environ.get("HIPRTC_PATH"):
        pytest.skip("needs a torch built for ROCm, or libhiprtc in HIPRTC_PATH")
    return gpu_libraries.CLibrary(ctypes.CDLL(os.environ["HIPRTC_PATH"]), "hiprtc")
