"""The loaders' `matmul` on the CPU, beside stock ComfyUI with dense weights."""

import inspect

import comfy.model_management
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.nodes import NODE_CLASS_MAPPINGS, UnetLoaderGGUF
from lazygguf.quant.tensor import is_quantized, params_of
from support.diffusion import forward, run
from support.encoders import load
from support.files import error
from support.products import recording
from support.shrunk import CASES, conditioning, generated
from support.twins import Subject
from support.versions import comfyui_lacks

pytest.importorskip("llvmlite")

from lazygguf.quant.int8.cpu import CpuProduct

INT8 = ("default", "default", False, "int8")


def marked(model):
    weights = model.named_parameters()
    return {key for key, w in weights if is_quantized(w) and params_of(w).matmul == "int8"}


def test_each_loader_has_it_last_and_exact_by_default():
    loaders = [node for name, node in NODE_CLASS_MAPPINGS.items() if "Loader" in name]
    assert len(loaders) == 6
    for node in loaders:
        *_, (name, (values, options)) = node.INPUT_TYPES()["optional"].items()
        assert (name, values, options["default"]) == ("matmul", ["exact", "int8"], "exact")
        *_, last = inspect.signature(getattr(node, node.FUNCTION)).parameters.values()
        assert (last.name, last.default) == ("matmul", "exact")


def test_flux_rounds_its_attention_and_mlps_and_nothing_else(unets):
    model = Subject.of_model("flux", unets, Type.Q8_0, *INT8).both[0].model.diffusion_model
    double = ("attn.qkv", "attn.proj", "mlp.0", "mlp.2")
    layers = [f"double_blocks.0.{stream}_{name}" for stream in ("img", "txt") for name in double]
    layers += ["single_blocks.0.linear1", "single_blocks.0.linear2"]
    assert marked(model) == {f"{layer}.weight" for layer in layers}


@pytest.mark.parametrize("name", ["flux", "wan", "sdxl"])
def test_a_model_with_a_lora_stays_near_its_dense_twin(name, unets):
    plain = Subject.of_model(name, unets, Type.Q8_0, *INT8)
    subject = plain.patched(plain.lora(1), 1.0)
    found, expected = subject.run(), subject.run(1)
    assert 1e-5 < error(found, expected) < 0.02 < error(plain.run(), expected)
    assert torch.equal(subject.run(), found)


def test_it_belongs_to_one_model_and_its_copies(flux):
    rounded = UnetLoaderGGUF().load_unet("m.gguf", matmul="int8")[0]
    load_again, arguments = rounded.cached_patcher_init
    assert marked(load_again(*arguments).model) == marked(rounded.model) != set()
    flux.both[0].model.load_state_dict(rounded.model.state_dict())
    flux.check()
    rounded.model.load_state_dict(flux.both[0].model.state_dict())
    assert marked(rounded.model) == marked(load_again(*arguments).model)


def test_training_is_exact_even_in_a_pass_without_gradients(flux, monkeypatch):
    if not hasattr(comfy.model_management, "in_training"):
        comfyui_lacks("in_training")
    rounded = UnetLoaderGGUF().load_unet("m.gguf", matmul="int8")[0]
    assert not torch.equal(run(rounded, "flux"), flux.run())
    monkeypatch.setattr(comfy.model_management, "in_training", True)
    assert torch.equal(forward(rounded, "flux"), flux.run())


def test_an_encoder_and_its_second_load(encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    exact, rounded = load("stable_audio"), load("stable_audio", matmul="int8")
    assert 1e-5 < error(conditioning(rounded), conditioning(exact)) < 0.1
    load_again, arguments = rounded.patcher.cached_patcher_init
    assert marked(load_again(*arguments).model) == marked(rounded.cond_stage_model)
    assert marked(exact.cond_stage_model) == set()


@pytest.mark.parametrize("case", ["gemma2", "qwen2.5-vl"])
def test_generation_multiplies_the_head_in_integers_too(case, encoders, monkeypatch):
    CASES[case].install(encoders, monkeypatch)
    exact, rounded = (load(CASES[case].type, matmul=matmul) for matmul in ("exact", "int8"))
    if not hasattr(super(type(exact), exact), "generate"):
        comfyui_lacks("generate")
    calls, expected = recording(CpuProduct, monkeypatch), generated(exact)
    assert calls == []
    assert generated(rounded)[:2] == expected[:2]
    embedding = next(m for m in exact.cond_stage_model.modules() if hasattr(m, "num_embeddings"))
    assert calls[-1] == (1, *embedding.weight.shape)
