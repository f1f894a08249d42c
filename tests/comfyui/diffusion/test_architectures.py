"""The diffusion loader on ComfyUI's models, against stock ComfyUI with the same weights dense."""

import inspect
import json
from dataclasses import replace

import pytest
import torch

from lazygguf.dequant import is_quantized
from lazygguf.errors import GGUFError
from lazygguf.nodes import UnetLoaderGGUF
from support import marks
from support.architectures import ARCHITECTURES, as_ggml_writes
from support.diffusion import run, stock_model, weights_of
from support.files import Model, error
from support.logs import warnings_in
from support.versions import comfyui_lacks, comfyui_module


@pytest.fixture
def load(unets):
    def load(model):
        name = model.write(unets / f"{len(list(unets.iterdir()))}.gguf").name
        return UnetLoaderGGUF().load_unet(name)[0]

    return load


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_is_detected_and_samples_as_stock(name, load, monkeypatch, caplog):
    architecture = ARCHITECTURES[name]
    model, dense = as_ggml_writes(architecture.weights(monkeypatch))
    model.metadata["config"] = "{}"
    ours, stock = load(model), stock_model(dense)
    assert type(ours.model.model_config).__name__ == architecture.detected
    assert ours.model.model_config.unet_config == stock.model.model_config.unet_config
    assert any(map(is_quantized, ours.model.parameters()))
    assert error(architecture.sample(ours), architecture.sample(stock)) < 1e-5
    assert warnings_in(caplog) == []


def test_sdxl_whose_projections_are_all_convolutions(load):
    """As stable-diffusion.cpp writes it."""
    weights = weights_of("sdxl")
    model = Model.of(
        {
            f"model.diffusion_model.{key}": weight[..., None, None]
            if key.endswith(("proj_in.weight", "proj_out.weight"))
            else weight
            for key, weight in weights.items()
        }
    )
    assert error(run(load(model), "sdxl"), run(stock_model(weights), "sdxl")) < 1e-5


def ltx2_with(monkeypatch, **options):
    module = comfyui_module("comfy.ldm.lightricks.av_model")
    if "cross_attention_adaln" not in inspect.getsource(module):
        comfyui_lacks("LTX-2.3 with connectors in the model")
    ltx2 = ARCHITECTURES["ltx-2"]
    return replace(ltx2, read=ltx2.read | options)


def test_ltx2_whose_connectors_are_in_the_encoders_file(load, monkeypatch, caplog):
    ltx2 = ltx2_with(monkeypatch)
    model, dense = as_ggml_writes(ltx2.weights(monkeypatch))
    model.metadata["config"] = "{}"
    ours = load(model.without("embeddings_connector"))
    (warning,) = warnings_in(caplog)
    assert "0.gguf has no weights for audio_embeddings_connector, video_emb" in warning
    assert error(ltx2.sample(ours), ltx2.sample(stock_model(dense))) < 1e-5
    with pytest.raises(GGUFError, match=r"0\.gguf: .*video_embeddings_connector.*second file"):
        ours.model.diffusion_model.preprocess_text_embeds(torch.ones(1, 4, 64), unprocessed=True)


LTX23 = dict(
    cross_attention_adaln=True,
    apply_gated_attention=True,
    caption_proj_before_connector=True,
    caption_projection_first_linear=False,
    connector_apply_gated_attention=True,
    connector_num_layers=3,
    connector_num_attention_heads=3,
    connector_attention_head_dim=64,
    audio_connector_num_attention_heads=4,
    audio_connector_attention_head_dim=32,
)
PUBLISHED = dict(
    rope_type="split",
    frequencies_precision="float64",
    causal_temporal_positioning=True,
    use_middle_indices_grid=True,
    av_ca_timestep_scale_multiplier=1000.0,
)


@pytest.mark.parametrize(("blocks", "settings"), [(1, {}), (48, PUBLISHED)])
@marks.full_size
def test_ltx23_without_its_config_key(blocks, settings, load, monkeypatch, caplog):
    ltx = ltx2_with(monkeypatch, **LTX23)
    fixed = {key: value for key, value in ltx.fixed.items() if key not in LTX23}
    ltx = replace(ltx, fixed=fixed, context=192 + 128)
    model, _ = as_ggml_writes(ltx.weights(monkeypatch))
    for key in [key for key in model.tensors if key.startswith("transformer_blocks.0.")]:
        model.tensors |= {
            key.replace(".0.", f".{n}.", 1): model.tensors[key] for n in range(blocks)
        }
    without = load(model)
    (warning,) = warnings_in(caplog)
    assert "0.gguf lacks LTX-2's config key" in warning
    model.metadata["config"] = json.dumps({"transformer": LTX23 | settings})
    assert torch.equal(ltx.sample(without), ltx.sample(load(model)))


def test_a_part_that_is_missing_and_runs_is_an_error(load):
    patcher = load(Model.of(weights_of("flux")).without("^final_layer"))
    with pytest.raises(GGUFError, match=r"0\.gguf: .*missing the weights of final_layer"):
        run(patcher, "flux")


@pytest.mark.parametrize(
    ("extra", "is_reported"),
    [
        ("model.diffusion_model.double_blocks.0.gate.weight", True),
        ("v_pred", True),
        ("model.diffusion_model.__index_timestep_zero__", False),
        ("first_stage_model.decoder.conv_in.weight", False),
        ("alphas_cumprod", False),
    ],
)
def test_a_tensor_without_a_place_is_reported(extra, is_reported, load, caplog):
    weights = {f"model.diffusion_model.{key}": w for key, w in weights_of("flux").items()}
    load(Model.of(weights | {extra: torch.ones(4)}))
    named = [extra.removeprefix("model.diffusion_model.") in each for each in warnings_in(caplog)]
    assert named == [True] * is_reported


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.without(r"txt_mlp\.2\.weight"),
        lambda model: model.resized({r"linear2\.weight": lambda shape: shape[::-1]}),
        lambda model: model.without("key_norm"),
    ],
)
def test_a_whole_file_is_not_to_be_downloaded_again(edit, load):
    with pytest.raises(GGUFError, match="another conversion") as refusal:
        load(edit(Model.of(weights_of("flux"))))
    assert "again" not in str(refusal.value)
