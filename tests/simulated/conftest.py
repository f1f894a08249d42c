"""Tests on the simulated device. Run them by themselves: `pytest tests/simulated`."""

import sys

import pytest
import torch

from lazygguf.quant.backends import ranking
from lazygguf.quant.backends.interface import Backend
from support import gpu_on_cpu, not_run
from support.places import COMFYUI

collect_ignore = [] if COMFYUI else ["comfyui"]
if sys.platform != "linux" or torch.__version__ < "2.14":
    collect_ignore_glob = ["*"]
    not_run.ABSENT_PARTS.append("all tests on the simulated device: they need Linux and torch 2.14")


@pytest.fixture
def rank(monkeypatch, fresh_choices):
    """Give the device the generated kernels, on this driver."""

    def rank(gpu):
        backend = Backend("generated", "sim", lambda: gpu.kernels)
        monkeypatch.setattr(ranking, "BACKENDS", [*ranking.BACKENDS, backend])
        return gpu

    return rank


@pytest.fixture(scope="session")
def warm_gpu():
    """One driver for many tests, so that each kernel is compiled once."""
    from support.simulated.driver import SimulatedGpu  # Importing it registers the device.

    return SimulatedGpu(gpu_on_cpu.nvrtc())
