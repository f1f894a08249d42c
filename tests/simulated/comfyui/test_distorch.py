"""MultiGPU's real DisTorch splits a model between the simulated device and the CPU."""

import importlib
import logging
import sys
import types

import comfy.model_management
import pytest
import torch
from comfy.model_patcher import ModelPatcher

from lazygguf.comfyui import host
from lazygguf.nodes import UnetLoaderGGUF
from support import marks
from support.diffusion import step
from support.files import error
from support.logs import warnings_in
from support.places import other_pack
from support.simulated.device import DEVICE
from support.simulated.machine import in_modes
from support.twins import Subject, patched


@pytest.fixture
def distorch(monkeypatch):
    """Its module, without the rest of the pack. What it replaces in ComfyUI is put back."""
    package = types.ModuleType("multigpu")
    package.__path__ = [str(other_pack("ComfyUI-MultiGPU"))]
    monkeypatch.setitem(sys.modules, "multigpu", package)
    monkeypatch.setattr(logging.getLogger("MultiGPU"), "mgpu_mm_log", str, raising=False)
    monkeypatch.setattr(ModelPatcher, "partially_load", ModelPatcher.partially_load)
    management = comfy.model_management
    monkeypatch.setattr(management, "load_models_gpu", management.load_models_gpu)
    soft_empty_cache = management.soft_empty_cache
    module = importlib.import_module("multigpu.distorch_2")
    management.soft_empty_cache = soft_empty_cache  # The pack's own needs a server.
    yield module
    if hasattr(ModelPatcher, "_distorch_patched"):
        del ModelPatcher._distorch_patched


@in_modes("dynamic")
@marks.other_programs
def test_the_self_checks_pass_under_its_patcher(distorch, start, caplog):
    start()
    distorch.register_patched_safetensor_modelpatcher()
    assert [each.self_check() for each in (host.PACKED_LAYERS, host.PATCHES, host.HOOKS)] == [
        None
    ] * 3
    assert not warnings_in(caplog)


@in_modes("full", "dynamic")
@marks.other_programs
def test_a_split_model_with_loras_and_hooks(distorch, start, unets):
    flux = Subject.of_model("flux", unets)
    stacks = [[flux.lora(1)], [flux.lora(2), flux.lora(3)], []]
    expected = [step(patched(flux.both[1], *loras), "flux") for loras in stacks]
    hooked = flux.with_hooks(1, (1.0, -0.5))
    machine = start()
    # What its loader nodes do around ours.
    distorch.register_patched_safetensor_modelpatcher()
    (base,) = UnetLoaderGGUF().load_unet("m.gguf")
    machine.vram = 100 * base.model_size()  # It rounds each share to a ten-thousandth of this.
    split = f"{DEVICE},{base.model_size() // 2}b;cpu,*#{DEVICE};0.1;cpu"
    base.model._distorch_v2_meta = {"full_allocation": split}

    first = step(base, "flux")
    for loras, twins in zip(stacks, expected, strict=True):
        assert error(step(patched(base, *loras), "flux"), twins) < 1e-5
        assert {weight.device.type for weight in base.model.parameters()} == {"cpu", DEVICE.type}
        assert machine.held > base.model_size() / 4
    assert error(Subject("flux", [base]).with_hooks(0, (1.0, -0.5)), hooked) < 1e-5
    assert torch.equal(step(base, "flux"), first)
