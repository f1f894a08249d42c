"""Files that keep scales beside their weights: scaled fp8, and ComfyUI's integer formats."""

import json

import comfy.ops
import comfy.quant_ops
import comfy.sd
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.comfyui import feature
from lazygguf.comfyui.compat import as_comfyui_gguf
from lazygguf.dequant import is_quantized
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_sd_loader
from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUF
from lazygguf.ops import GGMLOps
from support.diffusion import run, stock_model, with_lora
from support.files import Model, error
from support.logs import warnings_in
from support.originals import comfy_weights
from support.scaled import (
    FLUX,
    FORMATS,
    INT8,
    LINEARS,
    ROTATED,
    as_bytes,
    in_comfy_format,
    unscaled,
)
from support.shrunk import CASES, conditioning, stock_clip


@pytest.fixture
def load(unets):
    return lambda model: UnetLoaderGGUF().load_unet(model.write(unets / "m.gguf").name)[0]


@pytest.mark.parametrize(
    ("qtype", "name", "per_row"),
    [
        (Type.Q8_0, "scale_weight", False),
        (Type.F16, "weight_scale", False),
        (Type.F32, "scale_weight", False),
        (Type.Q4_0, "weight_scale", True),
    ],
)
def test_fp8_scales_are_applied(qtype, name, per_row, load, caplog):
    model, dense = unscaled(FLUX, LINEARS, qtype, name, per_row)
    ours, stock = load(model), stock_model(dense)
    weight = ours.model.diffusion_model.get_parameter(LINEARS[0])
    assert is_quantized(weight) and error(weight.dequantize(), dense[LINEARS[0]]) < 1e-6
    assert error(run(ours, "flux"), run(stock, "flux")) < 1e-5
    assert error(run(with_lora(ours, "flux"), "flux"), run(with_lora(stock, "flux"), "flux")) < 1e-5
    assert warnings_in(caplog) == []


def test_fp8_scales_in_an_encoder(encoders, monkeypatch):
    CASES["t5-base"].shrink_comfyui(monkeypatch)
    weights = comfy_weights("t5-v1.0")
    model, dense = unscaled(weights, [key for key in weights if "Dense" in key], Type.Q8_0)
    (ours,) = CLIPLoaderGGUF().load_clip(model.write(encoders / "m.gguf").name, "stable_audio")
    assert error(conditioning(ours), conditioning(stock_clip([dense], "stable_audio"))) < 1e-5


def test_scales_that_were_applied_and_copied_too_are_not_applied_twice(load, caplog):
    model, dense = unscaled(FLUX, LINEARS, Type.F32)
    model.tensors |= {key: dense[key].numpy() for key in LINEARS}
    assert error(run(load(model), "flux"), run(stock_model(dense), "flux")) < 1e-5
    assert ["scaled already" in warning for warning in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("name", FORMATS)
def test_integer_weights_run_in_comfyuis_own_layers(name, load, caplog):
    *notes, options = FORMATS[name]
    model, weights = in_comfy_format(*notes, **options)
    ours, stock = load(model), stock_model(weights)
    found = run(ours, "flux")
    assert error(found, run(stock, "flux")) < 1e-5 and warnings_in(caplog) == []
    assert error(found, run(stock_model(FLUX), "flux")) < (0.5 if name == "Q4_CR" else 0.05)
    assert error(run(with_lora(ours, "flux"), "flux"), run(with_lora(stock, "flux"), "flux")) < 1e-5


def test_other_packs_get_the_scales_too_or_an_error(unets):
    *notes, options = FORMATS["Q8_CR"]
    path = in_comfy_format(*notes, **options)[0].write(unets / "m.gguf")

    def build(loader):
        options = {"custom_operations": GGMLOps()}
        return comfy.sd.load_diffusion_model_state_dict(loader(path)[0], model_options=options)

    assert (
        error(run(build(as_comfyui_gguf.gguf_sd_loader), "flux"), run(stock_model(FLUX), "flux"))
        < 0.05
    )
    with pytest.raises(RuntimeError, match="holds integers"):
        build(gguf_sd_loader)


def with_integers(note, scale=True):
    model, key = Model.of(FLUX, "flux"), LINEARS[0]
    model.tensors[key] = (FLUX[key] * 500).to(torch.int8).numpy()
    if scale:
        model.tensors[key + "_scale"] = torch.ones(len(FLUX[key]), 1).numpy() / 500
    if note:
        model.metadata[f"comfy.gguf.quant.{key}"] = note if type(note) is str else json.dumps(note)
    return model


def beside_a_weight(**tensors):
    layer = LINEARS[0].removesuffix("weight")
    return Model.of(FLUX | {layer + name: value for name, value in tensors.items()})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_integers({"format": "int1_cr"}), "in the format int1_cr"),
        (with_integers({"format": "int4_cr"}), "in the format int4_cr"),
        (with_integers(INT8, scale=False), "no weight_scale"),
        (with_integers(None), "nothing says how they were quantized"),
        (with_integers("{"), "cannot be read"),
        (with_integers("[]"), "cannot be read"),
        (beside_a_weight(comfy_quant=as_bytes({"format": "nvfp4"}).float()), "from nvfp4"),
        (beside_a_weight(comfy_quant=as_bytes(ROTATED).float()), "from int8_tensorwise"),
        (beside_a_weight(weight_scale=torch.ones(3, 2)), "blocks of unknown size"),
        (beside_a_weight(pre_quant_scale=torch.ones(256)), "depend on .*pre_quant_scale"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(model, message, load):
    with pytest.raises(GGUFError, match=rf"m\.gguf: .*{message}") as refusal:
        load(model)
    assert "again" not in str(refusal.value)


@pytest.mark.parametrize("lacks", ["int8", "rotation"])
def test_a_comfyui_that_cannot_run_it_is_told_apart(lacks, load, monkeypatch):
    if lacks == "int8":
        monkeypatch.delitem(comfy.quant_ops.QUANT_ALGOS, "int8_tensorwise", raising=False)
    else:
        monkeypatch.setattr(feature, "RUNNING", min(feature.RUNNING, (0, 26, 0)))
    with pytest.raises(GGUFError, match=r"m\.gguf: .* is Q8_CR .*Update ComfyUI"):
        load(with_integers(ROTATED | {"weight_rotated": True}))
