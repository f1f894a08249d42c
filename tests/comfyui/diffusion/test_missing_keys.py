"""Files that lack a buffer, which ComfyUI may have left as whatever was in memory."""

import pytest
import torch

from lazygguf.comfyui.diffusion.missing_keys import check_missing_keys
from lazygguf.errors import GGUFError
from lazygguf.nodes import UnetLoaderGGUF
from support import marks
from support.architectures import ARCHITECTURES, Architecture
from support.diffusion import stock_model
from support.files import Model, error
from support.logs import warnings_in
from support.versions import comfyui_module


def load(model, folder):
    return UnetLoaderGGUF().load_unet(model.write(folder / "m.gguf").name)[0]


@pytest.fixture
def minimax_music(monkeypatch):
    """Its norms' biases and its RoPE's frequencies are buffers from `torch.empty`."""
    block = comfyui_module("comfy.ldm.minimax_music.dit").TransformerBlock
    build = block.__init__
    monkeypatch.setattr(block, "__init__", lambda self, *given: build(self, 8, 8, 8, *given[3:]))
    music = Architecture("MiniMaxMusic3", "minimax_music.dit.MiniMaxMusic3DiT", (), 0, {})
    return Model.of(music.weights(monkeypatch))


@marks.full_size
def test_a_buffer_without_a_value_is_a_missing_weight(minimax_music, unets):
    with pytest.raises(GGUFError, match=r"m\.gguf: .*missing the weights .*3\.ff_norm\.beta"):
        load(minimax_music.without(r"layers\.3\.ff_norm\.beta"), unets)


@marks.full_size
def test_a_module_of_such_buffers_is_an_error_when_it_runs(minimax_music, unets):
    model = load(minimax_music.without("inv_freq"), unets).model.diffusion_model
    with pytest.raises(GGUFError, match=r"m\.gguf: .*missing the weights of .*rotary_pos_emb"):
        model.diffusion_transformer.transformer(torch.ones(1, 4, 2304), torch.ones(1, 2048))


def test_pixart_needs_no_prompt_for_training(unets, monkeypatch, caplog):
    pixart = ARCHITECTURES["pixart"]
    weights = pixart.weights(monkeypatch)
    ours = load(Model.of(weights).without("y_embedding"), unets)
    assert error(pixart.sample(ours), pixart.sample(stock_model(weights))) < 1e-5
    assert warnings_in(caplog) == []


def holding(name, module):
    return torch.nn.ModuleDict({name: module})


@pytest.mark.parametrize(
    ("module", "build"),
    [
        ("wan.model_animate", lambda m: m.Blur([1.0, 3.0, 3.0, 1.0], (1, 1))),
        ("seedvr.model", lambda m: m.RotaryEmbedding3d(48)),
        ("modules.diffusionmodules.util", lambda m: m.AlphaBlender(0.5, "fixed")),
    ],
)
def test_buffers_that_comfyui_computes_may_be_absent(module, build, caplog):
    model = holding("part", build(comfyui_module(f"comfy.ldm.{module}")))
    missing = model.load_state_dict({}, strict=False).missing_keys
    assert missing and check_missing_keys("m.gguf", model, "model", set(missing)) == []
    assert warnings_in(caplog) == []


def test_a_learned_mix_factor_is_needed():
    blender = comfyui_module("comfy.ldm.modules.diffusionmodules.util").AlphaBlender(0.5, "learned")
    with pytest.raises(GGUFError, match=r"missing the weights 0\.mix_factor"):
        check_missing_keys("m.gguf", holding("0", blender), "model", {"0.mix_factor"})
