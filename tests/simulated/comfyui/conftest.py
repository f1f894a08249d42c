import gc

import comfy.model_management
import pytest

from support import marks
from support.comfyui_fixtures import (  # noqa: F401
    as_in_a_workflow,
    controlnets,
    encoders,
    unets,
    vaes,
)
from support.simulated.machine import MODES, Machine
from support.simulated.streams import ORDER


@pytest.fixture(params=marks.everyday(MODES, ["partial", "dynamic"]))
def mode(request):
    """A test runs in one mode of each patcher every day, unless it names its modes."""
    return request.param


@pytest.fixture
def start(mode, monkeypatch, rank, warm_gpu):
    """Until this is called, ComfyUI runs on the CPU. After it, on the generated kernels."""
    machines = []

    def start():
        comfy.model_management.unload_all_models()
        gc.collect()
        rank(warm_gpu).launches.clear()
        machines.append(Machine(mode, monkeypatch))
        return machines[0]

    yield start
    gc.collect()  # ComfyUI's unloading trips if a skipped test's model is collected in its midst.
    comfy.model_management.unload_all_models()
    for machine in machines:
        assert machine.cudart.refusals == 0 and machine.vbar_pins == 0
        assert not ORDER.races, ORDER.races[0]
