"""Save as GGUF quantizes on the second device, whatever each memory mode has done to the model."""

import shutil

import folder_paths
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.comfyui.calibration import gatherer_of
from lazygguf.nodes import CalibrateModelGGUF, SaveAsGGUF, UnetLoaderGGUF
from lazygguf.quantize.devices import working_device
from lazygguf.quantize.importance import rounding
from lazygguf.quantize.model import CPU
from support import marks
from support.diffusion import sample, step, stock_model, weights_of, with_lora
from support.files import Model, error
from support.logs import warnings_in


@pytest.mark.parametrize("loader", marks.everyday(["gguf", "stock"], ["gguf"]))
def test_a_model_that_is_loaded_with_another_lora(
    loader, start, unets, tmp_path, monkeypatch, caplog
):
    model = Model.of(weights_of("flux"), "flux").quantized()
    model.write(unets / "m.gguf")
    expected = step(with_lora(stock_model(model.dense()), "flux", 1), "flux")
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    machine = start()
    base = (
        UnetLoaderGGUF().load_unet("m.gguf")[0] if loader == "gguf" else stock_model(model.dense())
    )
    base = machine.fit(base)
    step(with_lora(base, "flux", -0.5), "flux")
    (text,) = SaveAsGGUF().save("Q6_K", "saved", with_lora(base, "flux", 1))
    name = shutil.move(tmp_path / text.split(",")[0], unets / "saved.gguf").name
    assert error(step(machine.fit(UnetLoaderGGUF().load_unet(name)[0]), "flux"), expected) < 0.04
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("mode", marks.everyday(["partial", "dynamic"], ["dynamic"]))
def test_calibrating_changes_no_picture_and_keeps_nothing_on_the_device(start, tmp_path):
    machine = start()
    base = machine.fit(stock_model(weights_of("flux")))
    expected, (watched,) = sample(base, "flux"), CalibrateModelGGUF().calibrate(base, str(tmp_path))
    assert torch.equal(sample(watched, "flux"), expected)
    gathered = gatherer_of(watched, "a test").importance
    assert all(each.squares.is_cpu and each.directions.is_cpu for each in gathered.values())
    key = "double_blocks.0.img_mlp.0.weight"
    rows, device = weights_of("flux")[key][:32], base.load_device
    assert working_device(device, [Type.Q4_K], with_gptq=True) == device
    on_device = rounding(Type.Q4_K, gathered[key], device)(rows.to(device))
    assert torch.equal(on_device.cpu(), rounding(Type.Q4_K, gathered[key], CPU)(rows))
