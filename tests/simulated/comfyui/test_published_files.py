"""Scaled and damaged files on a second device, in each memory mode."""

import comfy.model_management
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.errors import GGUFError
from lazygguf.nodes import UnetLoaderGGUF
from support.diffusion import step, stock_model
from support.files import Model, error
from support.holes import put_nan
from support.scaled import FLUX, FORMATS, LINEARS, in_comfy_format, unscaled
from support.simulated.device import DEVICE, counting
from support.simulated.machine import in_modes


def load(machine, path):
    return machine.fit(UnetLoaderGGUF().load_unet(path.name)[0])


@pytest.mark.parametrize("per_row", [False, True])
def test_fp8_scales(per_row, start, unets):
    model, dense = unscaled(FLUX, LINEARS, Type.Q8_0, per_row=per_row)
    expected = step(stock_model(dense), "flux")
    patcher = load(start(), model.write(unets / "m.gguf"))
    for _ in range(2):
        assert error(step(patcher, "flux"), expected) < 1e-5


@in_modes("full", "dynamic")
def test_the_scales_of_rows_are_uploaded_once(start, unets):
    model, _ = unscaled(FLUX, LINEARS, Type.Q8_0, per_row=True)
    step(patcher := load(start(), model.write(unets / "m.gguf")), "flux")
    layer = patcher.model.diffusion_model.get_submodule(LINEARS[0].removesuffix(".weight"))
    x = torch.ones(1, layer.in_features, device=DEVICE)
    counts = counting()
    layer(x)
    assert counts.uploaded == 0 < counts.launches


def test_q8_cr(start, unets):
    """Without a LoRA: ComfyUI merges that with a random generator, which this device lacks."""
    *notes, options = FORMATS["Q8_CR"]
    model, weights = in_comfy_format(*notes, **options)
    machine = start()
    expected = step(machine.fit(stock_model(weights)), "flux")
    comfy.model_management.unload_all_models()
    ours = load(machine, model.write(unets / "m.gguf"))
    for _ in range(2):
        assert error(step(ours, "flux"), expected) < 1e-5


def test_a_nan_scale_is_found_each_time_and_the_next_model_runs(start, unets):
    model = Model.of(FLUX, "flux").quantized()
    expected, machine = step(stock_model(model.dense()), "flux"), start()
    damaged = load(machine, put_nan(model.write(unets / "bad.gguf"), LINEARS[-2]))
    for _ in range(2):
        with pytest.raises(GGUFError, match=r"bad\.gguf: the file is damaged"):
            step(damaged, "flux")
    assert error(step(load(machine, model.write(unets / "good.gguf")), "flux"), expected) < 1e-5
