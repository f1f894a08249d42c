"""What a user is told whose files, type and model do not go together."""

import re

import comfy.sd
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from lazygguf import nodes
from lazygguf.errors import GGUFError
from support.architectures import ARCHITECTURES
from support.diffusion import sample, weights_of
from support.encoders import as_if_of_width, load
from support.files import Model
from support.logs import warnings_in
from support.shrunk import CASES, LM, comfy_encoder, override, small_clip


def install_as_if_at_full_size(name, width, encoders, monkeypatch):
    CASES[name].install(encoders, monkeypatch)
    as_if_of_width(width, monkeypatch)


@pytest.mark.parametrize(
    ("name", "width", "right", "wrong", "said"),
    [
        ("t5-base", 768, "stable_audio", "wan", "stable_audio for Stable Audio.*needs UMT5-XXL"),
        ("gemma2", 2304, "lumina2", "wan", "set type to lumina2.*needs UMT5-XXL"),
        ("qwen3-4b", 2560, "lumina2", "stable_diffusion", "lumina2 or flux2 for Z-Image"),
        ("t5-xxl", 4096, "chroma", "lumina2", r"flux or sd3 in DualCLIPLoader \(GGUF\).*chroma or"),
    ],
)
def test_a_wrong_type_loads_with_a_warning(
    name, width, right, wrong, said, encoders, monkeypatch, caplog
):
    install_as_if_at_full_size(name, width, encoders, monkeypatch)
    load(right)
    assert not any("does not fit" in text for text in warnings_in(caplog))
    load(wrong)
    assert re.search(
        rf"the type {wrong} does not fit model\.gguf .*{said}", warnings_in(caplog)[-1]
    )


@pytest.mark.parametrize(
    ("name", "width", "type_name"),
    [
        ("qwen3-0.6b", 1024, "stable_diffusion"),
        ("qwen3-vl-4b", 2560, "flux2"),
        ("qwen3.5", 2048, "wan"),
    ],
)
def test_no_warning_where_the_type_will_do(name, width, type_name, encoders, monkeypatch, caplog):
    install_as_if_at_full_size(name, width, encoders, monkeypatch)
    # Flux.2 Klein builds this of Qwen3-VL.
    override(monkeypatch, comfy_encoder("llama.Qwen3_4BConfig"), LM | dict(hidden_size=2560))
    load(type_name)
    assert not any("does not fit" in text for text in warnings_in(caplog))


def test_a_width_is_blamed_only_if_no_known_encoder_has_it(encoders, monkeypatch):
    Model.fixture("gemma2").write(encoders / "model.gguf")
    with pytest.raises(GGUFError, match=r"of this size \(32 wide\)\. Use Gemma 2 2B\. "):
        load("lumina2")
    as_if_of_width(2304, monkeypatch)
    with pytest.raises(GGUFError, match=r"of this size\. Use Gemma 2 2B\. "):
        load("lumina2")


def test_a_fault_in_comfyui_is_not_blamed_on_the_type(encoders, monkeypatch):
    def broken(*_, **__):
        raise OSError("tokenizer.json is not valid")

    install_as_if_at_full_size("t5-base", 768, encoders, monkeypatch)
    monkeypatch.setattr(comfy.sd, "load_text_encoder_state_dicts", broken)
    with pytest.raises(GGUFError, match=r"reinstall ComfyUI\. Details: OSError: tokenizer\.json"):
        load("stable_audio")


@pytest.mark.parametrize("loader", [nodes.TripleCLIPLoaderGGUF, nodes.QuadrupleCLIPLoaderGGUF])
def test_a_loader_without_a_type_does_not_blame_one(loader, encoders, monkeypatch):
    save_file(small_clip(monkeypatch, 3), encoders / "l.safetensors")
    with pytest.raises(GGUFError) as caught:
        loader().load_clip(*["l.safetensors"] * len(loader.FILE_INPUTS))
    said = f"{caught.value.found}. {caught.value.remedy}"
    assert said.startswith(f"{loader.TITLE} does not fit") and "one each of CLIP-L" in said
    assert "type" not in said


@pytest.mark.parametrize("qtype", [Type.Q8_0, Type.F32], ids=["packed", "dense"])
def test_a_sampler_says_that_the_text_encoder_does_not_fit(qtype, unets):
    model = Model.of(weights_of("wan"))
    (model.quantized() if qtype == Type.Q8_0 else model).write(unets / "wan.gguf")
    (patcher,) = nodes.UnetLoaderGGUF().load_unet("wan.gguf")
    with pytest.raises(GGUFError, match=r"768 wide, and the model takes 4096") as caught:
        sample(patcher.clone(), "wan", [[torch.ones(1, 128, 768), {}]])
    assert str(caught.value).startswith(
        "wan.gguf: the text encoder does not fit this model. "
        "For Wan, load UMT5-XXL in CLIPLoader (GGUF), with the type wan."
    )
    assert sample(patcher, "wan").isfinite().all()


@pytest.mark.parametrize("name", ["sd1.5", "sd3.5", "flux.2", "qwen-image", "z-image", "ltx-video"])
def test_whatever_layer_first_reads_the_prompt(name, unets, monkeypatch):
    model = ARCHITECTURES[name]
    Model.of(model.weights(monkeypatch)).quantized().write(unets / "m.gguf")
    (patcher,) = nodes.UnetLoaderGGUF().load_unet("m.gguf")
    takes = model.context
    monkeypatch.setattr(model, "context", 160)
    with pytest.raises(GGUFError, match=rf"does not fit.*160 wide, and the model takes {takes}"):
        model.sample(patcher)


def test_another_error_of_shapes_is_left_as_it_is(unets, monkeypatch):
    Model.of(weights_of("wan")).quantized().write(unets / "wan.gguf")
    (patcher,) = nodes.UnetLoaderGGUF().load_unet("wan.gguf")
    monkeypatch.setattr(patcher.model.diffusion_model, "freq_dim", 64)
    with pytest.raises(RuntimeError, match="cannot multiply"):
        sample(patcher, "wan")
