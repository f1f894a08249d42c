"""Save as GGUF quantizes on the second device, whatever each memory mode has done to the model."""

import shutil

import folder_paths
import pytest
import torch

from lazygguf.comfyui.calibration import gatherer_of
from lazygguf.nodes import CalibrateModelGGUF, SaveAsGGUF, UnetLoaderGGUF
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


@pytest.mark.parametrize("loader", marks.everyday(["gguf", "stock"], ["stock"]))
def test_calibrating_changes_no_picture_and_keeps_nothing_on_the_device(
    loader, start, unets, tmp_path, monkeypatch, caplog
):
    model = Model.of(weights_of("flux"), "flux").quantized()
    model.write(unets / "m.gguf")
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    machine = start()
    base = (
        UnetLoaderGGUF().load_unet("m.gguf")[0] if loader == "gguf" else stock_model(model.dense())
    )
    base = machine.fit(base)
    expected, (watched,) = sample(base, "flux"), CalibrateModelGGUF().calibrate(base, str(tmp_path))
    assert torch.equal(sample(watched, "flux"), expected)
    gathered = gatherer_of(watched, "a test").importance.values()
    assert all(each.squares.is_cpu and each.directions.is_cpu for each in gathered)
    errors = []
    for patcher in (watched, base):
        (text,) = SaveAsGGUF().save("Q4_K_M", "saved", patcher)
        name = shutil.move(tmp_path / text.split(",")[0], unets / f"{len(errors)}.gguf").name
        errors.append(
            error(sample(machine.fit(UnetLoaderGGUF().load_unet(name)[0]), "flux"), expected)
        )
    assert errors[0] < 0.7 * errors[1] and warnings_in(caplog) == []
