"""Which layers take int8, what stays exact, and what is said when a device has no product."""

import importlib.util
import pickle

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.nn import Parameter, functional

from lazygguf.dequant import dequantize_tensor
from lazygguf.quant.int8.layers import may_round, set_matmul
from lazygguf.quant.params import RowGroups
from lazygguf.quant.samples import random_rows
from lazygguf.quant.tensor import GGMLTensor, params_of, with_params
from lazygguf.weights import rows
from support.files import error
from support.logs import warnings_in
from support.originals import seeded

pytest.importorskip("llvmlite")

from lazygguf.quant.int8.cpu import CpuProduct

CPU = torch.device("cpu")
X = seeded("x", (2, 5, 256))


def packed(qtype=Type.Q4_K, count=32):
    return GGMLTensor.pack(torch.from_numpy(random_rows(qtype, count, 256)), qtype, (count, 256))


def in_a_block(weight, matmul="int8"):
    layer = torch.nn.Linear(256, len(weight), bias=False)
    layer.weight = Parameter(weight, requires_grad=False)
    model = torch.nn.Sequential(torch.nn.ModuleDict({"q": layer}))
    set_matmul(model, matmul, CPU, torch.float32)
    return layer


@torch.no_grad()
def difference_from_exact(layer, x=X):
    return error(layer(x), x.float() @ dequantize_tensor(layer.weight, torch.float32).T)


def test_only_the_plain_layers_of_blocks_may_round():
    assert all(
        map(
            may_round,
            [
                "diffusion_model.double_blocks.0.img_attn.qkv",
                "diffusion_model.blocks.12.ffn.0",
                "diffusion_model.input_blocks.4.1.transformer_blocks.0.ff.net.0.proj",
                "gemma2_2b.transformer.model.layers.3.mlp.gate_proj",
                "t5xxl.transformer.encoder.block.0.layer.1.DenseReluDense.wi_0",
                "clip_l.transformer.text_model.encoder.layers.0.mlp.fc1",
                "layers.0.mlp.experts.gate_up_proj",
            ],
        )
    )
    exact = [
        "diffusion_model.img_in",
        "diffusion_model.time_embedding.0",
        "diffusion_model.txt_in.2",
        "diffusion_model.final_layer.linear",
        "diffusion_model.double_blocks.0.img_mod.lin",
        "diffusion_model.single_blocks.0.modulation.lin",
        "diffusion_model.layers.0.adaLN_modulation.1",
        "diffusion_model.double_layers.0.modCX.1",
        "diffusion_model.input_blocks.1.0.emb_layers.1",
        "diffusion_model.transformer_blocks.0.norm1.linear",
        "layers.0.mlp.router",
    ]
    assert list(filter(may_round, exact)) == []


WEIGHTS = {
    "plain": packed,
    "of two types": lambda: rows.cat([packed(), packed(Type.Q8_0)]),
    "partly floats": lambda: rows.cat([packed(Type.F16), packed()]),
    "reordered": lambda: rows.regroup(packed(), RowGroups(2, 8, 2)),
    "scaled": lambda: with_params(packed(Type.NVFP4), factor=0.25),
    "with its columns regrouped": lambda: with_params(packed(), column_groups=(2, 4)),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_any_weight_is_rounded_a_little_and_keeps_its_values(name, caplog):
    weight = WEIGHTS[name]()
    layer = in_a_block(weight)
    assert 1e-3 < difference_from_exact(layer) < 0.012
    assert 1e-3 < difference_from_exact(layer, X.bfloat16()) < 0.012
    assert difference_from_exact(in_a_block(weight, "exact")) < 1e-6
    assert torch.equal(dequantize_tensor(layer.weight), dequantize_tensor(weight))
    assert warnings_in(caplog) == []


def test_the_choice_follows_a_weight_and_not_its_source():
    weight = packed()
    layer = in_a_block(weight)
    assert params_of(weight).matmul == "exact"
    other = in_a_block(packed(), "exact")
    other.weight.data, layer.weight.data = layer.weight.data, other.weight.data
    assert params_of(other.weight).matmul == "exact"
    for copy in (pickle.loads(pickle.dumps(layer.weight)), layer.weight.to(torch.bfloat16)):
        assert params_of(copy).matmul == "int8"


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_with_gradients_on_it_is_exact(needs_gradient):
    x = X.clone().requires_grad_(needs_gradient)
    assert torch.equal(in_a_block(packed())(x), functional.linear(X, packed()))


@pytest.mark.parametrize("bias", [torch.ones(32).half(), torch.ones(64)[::2], torch.ones(1)])
@torch.no_grad()
def test_any_bias_that_torch_would_add(bias):
    weight = in_a_block(packed()).weight
    assert error(functional.linear(X, weight, bias), functional.linear(X, weight) + 1) < 1e-6


def test_a_model_of_floats_is_told_that_nothing_changes(caplog):
    assert difference_from_exact(in_a_block(packed(Type.BF16))) < 1e-6
    (warning,) = warnings_in(caplog)
    assert "no quantized Linear. Use a quant of it" in warning


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="Choose exact or int8"):
        in_a_block(packed(), "int4")


def without_llvmlite(monkeypatch):
    find_spec = importlib.util.find_spec
    absent = lambda name, *rest: None if name == "llvmlite" else find_spec(name, *rest)  # noqa: E731
    monkeypatch.setattr(importlib.util, "find_spec", absent)


def with_wrong_sums(monkeypatch):
    linear = CpuProduct.linear
    monkeypatch.setattr(CpuProduct, "linear", lambda *given: linear(*given).clamp(-9, 9))


FAULTS = {
    "-m pip install llvmlite": without_llvmlite,
    "gave wrong sums": with_wrong_sums,
    "LAZYGGUF_KERNELS=torch is set": lambda patch: patch.setenv("LAZYGGUF_KERNELS", "torch"),
    "could not be built or run (TypeError": lambda patch: patch.setattr(CpuProduct, "linear", 0),
}


@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.parametrize("is_announced", [True, False], ids=["at its load", "at its first use"])
def test_without_a_product_it_is_exact_and_says_why_once(
    is_announced, reason, fresh_choices, monkeypatch, caplog
):
    FAULTS[reason](monkeypatch)
    weight = WEIGHTS["of two types"]()
    layer = (
        in_a_block(weight)
        if is_announced
        else in_a_block(with_params(weight, matmul="int8"), "exact")
    )
    assert len(warnings_in(caplog)) == is_announced
    assert difference_from_exact(layer) < 1e-6 and difference_from_exact(layer, 2 * X) < 1e-6
    (warning,) = warnings_in(caplog)
    assert "matmul is exact on cpu and not int8, because" in warning and reason in warning
