"""Tests on the simulated device. Run them by themselves: `pytest tests/simulated`."""

import sys

import pytest

from lazygguf.quant.backends import ranking
from lazygguf.quant.backends.interface import Backend
from support import gpu_on_cpu
from support.places import HOST

if sys.platform != "linux":
    pytest.exit("The simulated device needs Linux.", returncode=0)
try:
    from support.simulated.driver import SimulatedGpu
except (ImportError, AttributeError):
    pytest.exit("The simulated device needs torch 2.14 or later.", returncode=0)

collect_ignore = [] if HOST else ["comfyui"]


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
    return SimulatedGpu(gpu_on_cpu.nvrtc())
