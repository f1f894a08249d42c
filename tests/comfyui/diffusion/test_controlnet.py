"""Load ControlNet (GGUF), against ComfyUI's own loader on the dense twin."""

import diffusers
import nodes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lazygguf.errors import GGUFError
from lazygguf.nodes import InspectGGUF, LoadControlNetGGUF, UnetLoaderGGUF
from lazygguf.quant.tensor import is_quantized, params_of
from support import marks
from support.architectures import as_ggml_writes
from support.controlnets import KINDS, Controlled, controlnet_weights, stock_controlnet
from support.diffusion import weights_of
from support.files import Model, densified, error
from support.logs import warnings_in


def load(name="c.gguf", **options):
    return LoadControlNetGGUF().load(name, **options)[0]


def quantized(kind):
    return Model.of(controlnet_weights(kind), "pig").quantized()


@pytest.mark.parametrize("kind", marks.everyday(KINDS, ["unet", "flux-instantx", "sd3.5"]))
@marks.oldest
def test_it_equals_the_stock_loader_and_stays_packed(kind, controlnets, monkeypatch, caplog):
    model, controlled = quantized(kind), Controlled(kind, monkeypatch)
    model.write(controlnets / "c.gguf")
    ours, expected = load(), controlled.sample(stock_controlnet(model.dense()))
    assert error(controlled.sample(ours), expected) < 1e-5
    assert error(controlled.sample(None), expected) > 1e-2
    assert warnings_in(caplog) == []
    if kind not in ("control-lora", "t2i-adapter"):
        stored = [each[0] for each in model.tensors.values() if isinstance(each, tuple)]
        packed = list(filter(is_quantized, ours.control_model.parameters()))
        assert sum(each.numel() for each in packed) == sum(
            each.size // 34 * 32 for each in stored if each.ndim == 2
        )


@pytest.mark.parametrize("kind", ["unet", "sd3"])
def test_as_stable_diffusion_cpp_writes_it(kind, controlnets, monkeypatch):
    model, dense = as_ggml_writes(controlnet_weights(kind))
    if kind == "unet":
        model.tensors = {f"control_model.{name}": each for name, each in model.tensors.items()}
    model.write(controlnets / "c.gguf")
    controlled = Controlled(kind, monkeypatch)
    assert error(controlled.sample(load()), controlled.sample(stock_controlnet(dense))) < 1e-5


@pytest.mark.parametrize("kind", marks.everyday(KINDS, ["flux-instantx"]))
def test_what_quantize_makes(kind, controlnets, command, tmp_path, monkeypatch):
    weights, controlled = controlnet_weights(kind), Controlled(kind, monkeypatch)
    save_file(weights, tmp_path / "c.safetensors")
    expected = controlled.sample(stock_controlnet(weights))
    for mix, limit in (("F32", 1e-5), ("Q8_0", 2e-2)):
        path = controlnets / f"c-{mix}.gguf"
        assert command("quantize", tmp_path / "c.safetensors", "-o", path)[0] == 0
        assert error(controlled.sample(load(path.name)), expected) < limit
    assert path.stat().st_size < (controlnets / "c-F32.gguf").stat().st_size
    assert command("export", path, "-o", controlnets / "back.safetensors")[0] == 0
    (exported,) = nodes.ControlNetLoader().load_controlnet("back.safetensors")
    assert error(controlled.sample(exported), expected) < 2e-2


@marks.full_size
def test_a_diffusers_folder_for_sdxl(controlnets, command, tmp_path, caplog):
    """ComfyUI knows such a UNet only at a published size, and this is the smallest."""
    blocks = dict(down_block_types=["DownBlock2D"] * 3, transformer_layers_per_block=0)
    sizes = dict(block_out_channels=[320, 640, 1280], projection_class_embeddings_input_dim=2816)
    blocks |= dict(use_linear_projection=True)
    original = diffusers.ControlNetModel(
        **blocks, **sizes, addition_embed_type="text_time", addition_time_embed_dim=256
    )
    torch.manual_seed(0)
    for weight in original.parameters():  # Some begin as zeros.
        weight.normal_(std=0.02)
    original.save_pretrained(tmp_path / "folder")
    assert command("quantize", tmp_path / "folder", "-o", controlnets / "c-Q8_0.gguf")[0] == 0
    found = load("c-Q8_0.gguf").control_model.state_dict()
    expected = stock_controlnet(original.state_dict()).control_model.state_dict()
    assert found.keys() == expected.keys() and warnings_in(caplog) == []
    assert max(error(each, expected[key]) for key, each in densified(found).items()) < 1e-2


def test_the_shuffle_model_pools_whatever_quantize_names_it(controlnets, command, tmp_path):
    source = tmp_path / "control_v11e_sd15_shuffle_fp16.safetensors"
    save_file(controlnet_weights("unet"), source)
    assert command("quantize", source, "-o", controlnets / "renamed.gguf")[0] == 0
    for name in ("control_v11e_sd15_shuffle-Q8_0.gguf", "c.gguf"):
        quantized("unet").write(controlnets / name)
    names = ("renamed.gguf", "control_v11e_sd15_shuffle-Q8_0.gguf", "c.gguf")
    assert [load(name).global_average_pooling for name in names] == [True, True, False]


def test_matmul_reaches_its_layers(controlnets):
    quantized("flux-xlabs").write(controlnets / "c.gguf")
    weight = load(matmul="int8").control_model.double_blocks[0].img_attn.qkv.weight
    assert params_of(weight).matmul == "int8"


@pytest.mark.parametrize("kind", ["unet", "flux-instantx"])
def test_missing_and_unused_tensors(kind, controlnets, caplog):
    quantized(kind).without(r"attn1?\.to_out\.0\.weight").write(controlnets / "c.gguf")
    with pytest.raises(GGUFError, match=r"c\.gguf.*this ControlNet file is missing the weights"):
        load()
    model = quantized(kind)
    model.tensors["newer_part.weight"] = np.ones((4, 4), np.float32)
    model.write(controlnets / "more.gguf")
    load("more.gguf")
    (warning,) = warnings_in(caplog)
    assert "more.gguf" in warning and "no place for newer_part.weight" in warning


def test_a_damaged_weight_is_named(controlnets, monkeypatch):
    model = quantized("flux-xlabs")
    model.tensors["controlnet_blocks.0.weight"][0][100:103] = 0xFF
    model.write(controlnets / "c.gguf")
    with pytest.raises(GGUFError, match=r"c\.gguf.*controlnet_blocks\.0\.weight"):
        Controlled("flux-xlabs", monkeypatch).sample(load())


MODEL_PATCH = {"control_layers.0.after_proj.weight": (32, 32), "control_all_x_embedder.bias": (32,)}


def test_what_is_no_whole_controlnet(controlnets, command, tmp_path):
    patch = Model("pig", {}, {key: np.ones(shape, "f4") for key, shape in MODEL_PATCH.items()})
    differences = quantized("unet")
    differences.tensors["difference"] = np.ones(1, np.float32)
    for model, words in ((patch, "ModelPatchLoader"), (differences, "only its differences")):
        path = model.write(controlnets / f"{len(words)}.gguf")
        with pytest.raises(GGUFError, match=words):
            load(path.name)
        status, _, errors = command("quantize", path, "-o", tmp_path / "out.gguf")
        assert status == 1 and words in errors
    Model.of(weights_of("flux"), "flux").write(controlnets / "c.gguf")
    with pytest.raises(GGUFError, match=r"a diffusion model, not a ControlNet.*Unet Loader"):
        load()


@pytest.mark.parametrize("kind", marks.everyday(KINDS, ["flux-xlabs", "flux-instantx"]))
def test_unet_loader_and_inspect_send_it_to_its_node(kind, unets, controlnets, monkeypatch):
    Controlled(kind, monkeypatch)  # This has ComfyUI accept the small sizes.
    path = quantized(kind).write(unets / "c.gguf")
    with pytest.raises(GGUFError, match=r"a ControlNet, not a diff.*models/controlnet.*\(GGUF\)"):
        UnetLoaderGGUF().load_unet("c.gguf")
    assert "Move it to models/controlnet" in InspectGGUF().inspect("c.gguf")[0]
    path.rename(controlnets / "c.gguf")
    report = " ".join(InspectGGUF().inspect("c.gguf")[0].split())
    assert "Node Load ControlNet (GGUF)" in report.replace(":", "") and "Move it" not in report
    assert "Loads yes" in report.replace(":", "")
