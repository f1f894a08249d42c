"""Save as GGUF quantizes on the second device, whatever each memory mode has done to the model."""

import shutil

import folder_paths
import pytest

from lazygguf.nodes import SaveAsGGUF, UnetLoaderGGUF
from support import marks
from support.diffusion import step, stock_model, weights_of, with_lora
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
