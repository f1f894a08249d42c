"""Calibrate Model (GGUF) with ComfyUI's sampler, and the two nodes that save what it gathers."""

from collections import OrderedDict

import folder_paths
import pytest
import torch
from comfy.supported_models import HunyuanVideo
from comfy_api.torch_helpers import set_torch_compile_wrapper
from safetensors.torch import save_file

from lazygguf.comfyui import calibration
from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.nodes import CalibrateModelGGUF, SaveAsGGUF, SaveImatrixGGUF, UnetLoaderGGUF
from lazygguf.quantize.diffusion import diffusion_model
from lazygguf.quantize.imatrix import read_imatrix, write_imatrix
from lazygguf.quantize.importance import Importance
from lazygguf.quantize.model import Weight
from support import marks
from support.diffusion import MODELS, prompt, sample, stock_model, weights_of, with_lora
from support.files import error
from support.sources import read_back
from support.twins import Subject

KEY = "double_blocks.0.img_mlp.2.weight"


@pytest.fixture(autouse=True)
def nothing_gathered(monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "_latest", OrderedDict())
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))


def calibrating(patcher, label=""):
    return CalibrateModelGGUF().calibrate(patcher, label)[0]


def gathered(patcher):
    return calibration.gatherer_of(patcher, "a test")


@pytest.mark.parametrize("which", [0, 1], ids=["from gguf", "from stock"])
@pytest.mark.parametrize("name", marks.everyday(MODELS, ["flux"]))
def test_the_picture_stays_and_every_linear_is_seen(name, which, unets):
    patcher = with_lora(Subject.of_model(name, unets).both[which], name)
    expected, watched = sample(patcher, name), calibrating(patcher)
    assert torch.equal(sample(watched, name), expected)
    matrices = {key for key, weight in weights_of(name).items() if weight.ndim == 2}
    assert gathered(watched).importance.keys() == matrices and gathered(watched).calls == 3
    sample(patcher, name)
    assert gathered(watched).calls == 3 and gathered(patcher) is None
    assert not any(layer._forward_pre_hooks for layer in patcher.model.modules())


@marks.compilers
def test_a_compiled_model_is_calibrated_too():
    patcher = stock_model(weights_of("wan"))
    watched = calibrating(patcher)
    set_torch_compile_wrapper(watched, backend="eager")
    assert error(sample(watched, "wan"), sample(patcher, "wan")) < 1e-5
    assert gathered(watched).importance.keys() == {
        k for k, w in weights_of("wan").items() if w.ndim == 2
    }


def test_the_sums_are_of_all_runs_of_one_model_under_one_label():
    patcher, seen = stock_model(weights_of("flux")), []
    layer = patcher.model.diffusion_model.get_submodule(KEY.removesuffix(".weight"))
    layer.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].flatten(0, -2)))
    sample(calibrating(patcher), "flux")
    # As after ComfyUI has dropped the nodes' outputs, and with a node after ours.
    watched = calibrating(patcher.clone()).clone()
    sample(watched, "flux", [prompt("flux", 1)])
    found, x = gathered(watched).importance[KEY], torch.cat(seen)
    torch.testing.assert_close(found.squares, x.square().sum(0))
    assert found.count == len(x)
    for other in (calibrating(patcher, "again"), calibrating(with_lora(patcher, "flux"))):
        with pytest.raises(GGUFError, match=r"nothing has been sampled .* sample first"):
            SaveAsGGUF().save("Q8_0", "a", other)


def test_the_node_and_the_command_write_the_same_better_file(unets, save, command, tmp_path):
    save_file(weights_of("flux"), source := tmp_path / "flux.safetensors")
    patcher = stock_model(weights_of("flux"))
    watched, before = calibrating(patcher), SaveAsGGUF.IS_CHANGED()
    for seed in (1, 2):
        sample(watched, "flux", [prompt("flux", seed)])
    assert SaveAsGGUF.IS_CHANGED() != before
    (plain,) = save(unets, "Q4_K_M", "plain", model=patcher)
    (calibrated,) = save(unets, "Q4_K_M", model=watched)
    assert read_gguf(unets / calibrated).metadata["quantize.calibration"] == "imatrix"
    expected = sample(patcher, "flux")
    errors = [
        error(sample(UnetLoaderGGUF().load_unet(n)[0], "flux"), expected)
        for n in (calibrated, plain)
    ]
    assert errors[0] < 0.7 * errors[1]

    (text,) = SaveImatrixGGUF().save(watched, "flux")
    assert text.startswith("flux_imatrix_00001_.gguf") and text.endswith("from 6 model calls")
    imatrix, path = tmp_path / "output" / text.split(",")[0], tmp_path / "m-Q4_K_M.gguf"
    assert command("quantize", source, "-o", path, "--imatrix", imatrix)[0] == 0
    ours, theirs = read_back(path)[1], read_back(unets / calibrated)[1]
    assert all(torch.equal(ours[key][1], theirs[key][1]) for key in ours)


def test_hunyuan_videos_published_names_get_their_layers_importance(tmp_path):
    layers = ("img_attn_qkv", "txt_attn_proj", "img_mod.linear", "img_mlp.fc1", "txt_mlp.fc2")
    keys = [f"double_blocks.0.{layer}.weight" for layer in layers]
    keys += ["single_blocks.0.modulation.linear.weight"]
    renamed = HunyuanVideo.process_unet_state_dict(None, {key: key for key in keys})
    importance = {
        name: Importance(torch.full((4,), 1.0 + keys.index(key))) for name, key in renamed.items()
    }
    write_imatrix(path := str(tmp_path / "imatrix.gguf"), importance, 1)
    model = diffusion_model("m", {key: Weight.of(torch.ones(2, 4)) for key in keys}, {})
    found = read_imatrix(path, model)
    assert [found[key].squares[0] for key in keys] == [1, 2, 3, 4, 5, 6]


def test_a_model_that_has_not_come_through_the_node():
    patcher = stock_model(weights_of("wan"))
    with pytest.raises(GGUFError, match="has not come through Calibrate Model"):
        SaveImatrixGGUF().save(patcher, "a")
    (text,) = SaveAsGGUF().save("Q8_0", "a", patcher, calibrate=True)
    assert "not calibrated: that takes Calibrate Model (GGUF)" in text
