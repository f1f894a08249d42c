import inspect
import json

import comfy.model_detection
import comfy.utils
import numpy as np
import pytest
import torch
from comfy.ldm.lumina.model import NextDiT
from gguf import GGMLQuantizationType as Type

from lazygguf.dequant import is_quantized
from lazygguf.errors import GGUFError
from lazygguf.nodes import UnetLoaderGGUF, UnetLoaderGGUFAdvanced
from support import marks
from support.diffusion import BUILD, MODELS, run, stock_model, weights_of
from support.files import Model, assert_same, error
from support.originals import FIXTURES, comfy_weights, seeded
from support.versions import comfyui_lacks


@pytest.fixture
def load(unets):
    def load(model, *options):
        name = model.write(unets / f"{len(list(unets.iterdir()))}.gguf").name
        return UnetLoaderGGUFAdvanced().load_unet(name, *options)[0]

    return load


def quantized(name, tag="flux", qtype=Type.Q8_0):
    return Model.of(weights_of(name), tag).quantized(qtype)


@pytest.mark.parametrize(
    "qtype",
    marks.everyday(
        [Type.Q8_0, Type.Q4_K, Type.BF16, Type.F16],
        [Type.Q4_K, Type.BF16],
    ),
    ids=lambda qtype: qtype.name,
)
@pytest.mark.parametrize("name", MODELS)
def test_equals_its_dense_twin(name, qtype, load):
    model = quantized(name, name, qtype)
    patcher = load(model)
    found = run(patcher, name)
    assert (
        type(found) is torch.Tensor and error(found, run(stock_model(model.dense()), name)) < 1e-5
    )
    assert any(map(is_quantized, patcher.model.parameters()))


def test_the_reported_size_is_the_packed_size(load, unets):
    patcher = load(quantized("flux"))
    assert 0.98 < patcher.model_size() / (unets / "0.gguf").stat().st_size < 1.02
    assert patcher.model.diffusion_model.img_in.weight.dtype.is_floating_point


@pytest.mark.parametrize("tag", ["pig", "wan", "future_model", "llama", None])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_the_tag_and_the_prefix_do_not_matter(tag, prefix, load):
    model = quantized("flux", tag)
    model.tensors = {prefix + key: value for key, value in model.tensors.items()}
    assert torch.equal(run(load(model), "flux"), run(load(quantized("flux")), "flux"))


def test_qk_norms_under_their_old_name(load):
    model = quantized("flux")
    model.tensors = {
        key.replace("_norm.weight", "_norm.scale"): value for key, value in model.tensors.items()
    }
    assert torch.equal(run(load(model), "flux"), run(load(quantized("flux")), "flux"))


def test_weights_reshaped_into_whole_blocks(load):
    """As ComfyUI-GGUF's converter stores SDXL: convolutions, and rows that are not whole blocks."""
    weights, model = weights_of("sdxl"), Model.of(weights_of("sdxl"), "sdxl")
    for key, weight in weights.items():
        if weight.ndim > 1 and weight.numel() % 256 == 0:
            model.tensors[key] = weight.reshape(-1, 256).numpy()
            model.metadata[f"comfy.gguf.orig_shape.{key}"] = list(weight.shape)
    dense = {
        key: value.view(weights[key].shape)
        for key, value in model.quantized(Type.Q5_K).dense().items()
    }
    assert error(run(load(model), "sdxl"), run(stock_model(dense), "sdxl")) < 1e-5


def test_as_stable_diffusion_cpp_writes_them(load):
    """Leading axes of size 1 are lost, five axes become four, and even norms are quantized."""
    weights, model = weights_of("wan"), Model.of(weights_of("wan"))
    for key, weight in weights.items():
        model.tensors[key] = (weight.flatten(0, 1) if weight.ndim == 5 else weight.squeeze(0))[
            None
        ].numpy()
    model.quantized()
    model.tensors = {
        key: (t[0][0], t[1]) if isinstance(t, tuple) else t[0] for key, t in model.tensors.items()
    }
    assert isinstance(model.tensors["blocks.0.norm3.weight"], tuple) and isinstance(
        model.tensors["head.modulation"], tuple
    )
    dense = {key: value.view(weights[key].shape) for key, value in model.dense().items()}
    assert error(run(load(model), "wan"), run(stock_model(dense), "wan")) < 1e-5


def test_a_linear_stored_as_a_convolution(load):
    model = Model.of(weights_of("sdxl"))
    key = "middle_block.1.proj_in.weight"
    model.tensors[key] = model.tensors[key][..., None, None]
    assert error(run(load(model), "sdxl"), run(stock_model(weights_of("sdxl")), "sdxl")) < 1e-5


def as_diffusers(weights, table):
    return {
        theirs: weights[ours]
        if isinstance(ours, str)
        else (ours[2] if len(ours) > 2 else lambda w: w)(
            weights[ours[0]].narrow(*ours[1]) if ours[1] else weights[ours[0]]
        ).contiguous()
        for theirs, ours in table.items()
        if (ours if isinstance(ours, str) else ours[0]) in weights
    }


@pytest.mark.parametrize("mixed", [False, True])
def test_separate_q_k_and_v_are_fused_as_bytes(mixed, load):
    table = comfy.utils.flux_to_diffusers(
        {"depth": 1, "depth_single_blocks": 1, "hidden_size": 256}
    )
    model = Model.of(as_diffusers(weights_of("flux"), table), "flux")
    model.quantized(Type.Q5_0, only="to_v" if mixed else "nothing").quantized()
    patcher = load(model)
    assert is_quantized(patcher.model.diffusion_model.double_blocks[0].img_attn.qkv.weight)
    assert error(run(patcher, "flux"), run(stock_model(model.dense()), "flux")) < 1e-5


def test_z_image_with_separate_q_k_v_and_flattened_pad_tokens(load, monkeypatch):
    if "z_image" not in inspect.getsource(comfy.model_detection.convert_diffusers_mmdit):
        comfyui_lacks("key map for diffusers' Z-Image")
    config = dict(
        dim=96,
        n_layers=1,
        n_heads=3,
        n_kv_heads=3,
        axes_dims=[8, 12, 12],
        cap_feat_dim=32,
        multiple_of=32,
        in_channels=16,
        qk_norm=True,
        z_image_modulation=True,
        pad_tokens_multiple=32,
    )
    build = NextDiT.__init__
    monkeypatch.setattr(
        NextDiT, "__init__", lambda self, **options: build(self, **options | config)
    )
    weights = {
        key: seeded(key, tuple(value.shape)) for key, value in NextDiT(**BUILD).state_dict().items()
    }
    model = Model.of(
        as_diffusers(weights, comfy.utils.z_image_to_diffusers({"n_layers": 1, "dim": 96}))
    ).quantized()
    expected = stock_model(model.dense()).model.diffusion_model.state_dict()
    model.tensors["x_pad_token"] = (model.tensors["x_pad_token"][0][0], Type.Q8_0)
    loaded = load(model).model.diffusion_model
    assert is_quantized(loaded.layers[0].attention.qkv.weight) and loaded.x_pad_token.shape == (
        1,
        96,
    )
    assert_same(loaded.state_dict(), expected)


def test_the_config_metadata_reaches_detection(load, monkeypatch):
    seen, detect = [], comfy.model_detection.detect_unet_config
    monkeypatch.setattr(
        comfy.model_detection,
        "detect_unet_config",
        lambda sd, prefix, metadata=None: seen.append(metadata) or detect(sd, prefix, metadata),
    )
    model = quantized("flux")
    model.metadata["config"] = json.dumps({"transformer": {"a": 1}})
    load(model)
    assert json.loads(seen[-1]["config"]) == {"transformer": {"a": 1}}


def test_options_belong_to_one_model(load):
    model = quantized("flux")
    exact, rounded = load(model), load(model, "bfloat16", "default", False)
    dense = model.dense()
    narrowed = {
        key: value.bfloat16().float() if isinstance(model.tensors[key], tuple) else value
        for key, value in dense.items()
    }
    assert error(run(rounded, "flux"), run(stock_model(narrowed), "flux")) < 1e-5
    assert error(run(exact, "flux"), run(stock_model(dense), "flux")) < 1e-5
    assert error(run(exact, "flux"), run(rounded, "flux")) > 1e-4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: quantized("flux").without(r"txt_mlp\.2\.weight"),
            r"missing the weights double_blocks\.0\.txt_mlp\.2\.weight",
        ),
        (
            lambda: quantized("wan").without(r"blocks\.1\.modulation"),
            r"missing the weights blocks\.1\.modulation",
        ),
        (
            lambda: Model.of(weights_of("flux")).resized({r"linear2\.weight": lambda s: s[::-1]}),
            r"misshapen.*single_blocks\.0\.linear2",
        ),
        (
            lambda: Model.fixture("qwen2.5-vl"),
            r"text encoder.*models/text_encoders.*CLIPLoader \(GGUF\)",
        ),
        (
            lambda: Model.of(comfy_weights("t5"), "pig"),
            r"text encoder.*models/text_encoders.*CLIPLoader \(GGUF\)",
        ),
        (lambda: Model.fixture("mmproj/gemma3"), "vision projector"),
        (lambda: Model("x", {}, {"a": np.ones(2, "f")}), "recognises no model"),
    ],
)
def test_refusals(make, message, load):
    with pytest.raises(GGUFError, match=rf"0\.gguf: .*{message}"):
        load(make())


def test_the_plain_loader_takes_the_advanced_arguments(unets):
    quantized("flux").write(unets / "m.gguf")
    (unets / "t5.gguf").write_bytes((FIXTURES / "t5.gguf").read_bytes())
    assert (
        run(UnetLoaderGGUF().load_unet("m.gguf", None, "target", None)[0], "flux").isfinite().all()
    )
