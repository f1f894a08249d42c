"""Save as GGUF and `quantize`: what they write reloads as the model that stock ComfyUI merges."""

import functools
import importlib
import os
import sys
import types
from dataclasses import replace

import comfy.hooks
import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.ldm.audio.dit import AudioDiffusionTransformer
from comfy.ldm.audio.embedders import NumberConditioner
from comfy_extras.nodes_model_merging import ModelMergeSimple
from safetensors.torch import save_file

from lazygguf.container import read_gguf
from lazygguf.dequant import is_quantized
from lazygguf.errors import GGUFError
from lazygguf.families import diffusion_names
from lazygguf.families.detect import identify
from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import DualCLIPLoaderGGUF, UnetLoaderGGUF
from lazygguf.quantize.model import type_name_of
from support import marks
from support.architectures import ARCHITECTURES
from support.diffusion import BUILD, MODELS, lora_for, run, stock_model, weights_of, with_lora
from support.encoders import load, load_for_flux, parts, through_the_model
from support.files import Model, densified, error
from support.logs import warnings_in
from support.originals import seeded
from support.places import COMFYUI
from support.shrunk import CASES, conditioning, stock_clip
from support.twins import Subject


def reloaded(name):
    return UnetLoaderGGUF().load_unet(name)[0]


@pytest.mark.parametrize("which", [0, 1], ids=["from gguf", "from stock"])
@pytest.mark.parametrize("name", marks.everyday(MODELS, ["flux"]))
def test_a_model_with_a_lora(name, which, unets, save):
    base = Subject.of_model(name, unets)
    # A UNet's convolutions are quantized too, so its LoRA must be stronger to stand out.
    strength = 2.0 if name == "sdxl" else 1.0
    tuned, other = base.patched(base.lora(1), strength), base.patched(base.lora(2), 1.0)
    expected, plain = tuned.run(1), base.run(1)
    before = other.run(which)  # Another LoRA is now loaded in the same model.
    for mix, limit in (("F32", 1e-5), ("Q8_0", 0.02), ("Q4_K_M", 0.25)):
        (file,) = save(unets, mix, model=tuned.both[which])
        assert file == f"tuned_{mix}_00001_.gguf"
        found = error(run(reloaded(file), name), expected)
        assert found < limit and found < error(plain, expected) / 2
    assert torch.equal(other.run(which), before)


def test_a_merge_of_a_packed_and_a_dense_model(flux, unets, save):
    other = stock_model(
        {key: seeded("other" + key, w.shape) for key, w in weights_of("flux").items()}
    )
    ours, stock = (ModelMergeSimple().merge(model, other, 0.3)[0] for model in flux.both)
    (file,) = save(unets, model=ours)
    assert error(run(reloaded(file), "flux"), run(stock, "flux")) < 1e-5


def test_a_scaled_fp8_model(unets, save):
    weights, dense = dict(weights_of("flux")), dict(weights_of("flux"))
    for key in [key for key, w in weights.items() if "blocks" in key and w.ndim == 2]:
        scale = weights[key].abs().max() / 448
        weights[key] = (weights[key] / scale).to(torch.float8_e4m3fn)
        weights[key.replace(".weight", ".scale_weight")], dense[key] = (
            scale,
            weights[key].float() * scale,
        )
    model = stock_model(weights | {"scaled_fp8": torch.empty(0, dtype=torch.float8_e4m3fn)})
    (file,) = save(unets, model=with_lora(model, "flux"))
    assert (
        error(run(reloaded(file), "flux"), run(with_lora(stock_model(dense), "flux"), "flux"))
        < 1e-5
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_what_comfyui_has_made_float32_is_saved_no_wider_than_in_its_file(dtype, unets, save):
    weights = {key: (weight / 3).to(dtype) for key, weight in weights_of("sdxl").items()}
    options = {"dtype": torch.float32}
    model = comfy.sd.load_diffusion_model_state_dict(dict(weights), model_options=options)
    assert next(model.model.diffusion_model.parameters()).dtype == torch.float32
    (file,) = save(unets, "Q4_K_M", model=with_lora(model, "sdxl"))
    tensors = read_gguf(unets / file).tensors
    wide = {key: info for key, info in tensors.items() if "Q" not in info.qtype.name}
    assert all(info.nbytes == weights[key].nbytes for key, info in wide.items())
    assert wide["time_embed.0.bias"].qtype.name == type_name_of(weights["time_embed.0.bias"])
    assert sum(info.nbytes for info in tensors.values()) < 0.5 * sum(
        w.nbytes for w in weights.values()
    )


def test_what_stable_audio_has_beside_its_model_is_kept(
    unets, save, command, monkeypatch, tmp_path, caplog
):
    build, small = AudioDiffusionTransformer.__init__, dict(embed_dim=128, depth=1, num_heads=2)
    monkeypatch.setattr(
        AudioDiffusionTransformer, "__init__", functools.partialmethod(build, **small)
    )
    shapes = AudioDiffusionTransformer(**BUILD).state_dict()
    weights = {f"model.model.{key}": seeded(key, tuple(w.shape)) for key, w in shapes.items()}
    for name in ("start", "total"):
        embedder = NumberConditioner(768).state_dict()
        weights |= {
            f"conditioner.conditioners.seconds_{name}.{k}": seeded(name + k, tuple(w.shape))
            for k, w in embedder.items()
        }
    save_file(weights, source := tmp_path / "audio.safetensors")
    assert command("quantize", source, "-o", unets / "m-Q8_0.gguf")[0] == 0
    model = reloaded("m-Q8_0.gguf")
    for each in (model, reloaded(*save(unets, model=model))):
        for key, weight in each.model.seconds_total_embedder.state_dict().items():
            assert torch.equal(weight, weights[f"conditioner.conditioners.seconds_total.{key}"])
    assert warnings_in(caplog) == []


def test_a_model_that_only_the_users_comfyui_knows(command, unets, monkeypatch, tmp_path):
    """As one that is newer than lazygguf."""
    monkeypatch.delitem(diffusion_names._COMFYUI_NAMES, "Wan")
    save_file(weights_of("wan"), source := tmp_path / "new.safetensors")
    arguments = "quantize", source, "-o", unets / "m.gguf"
    assert "give --comfyui a ComfyUI that loads it" in command(*arguments)[2]
    assert command(*arguments, "--comfyui", COMFYUI)[0] == 0
    save_file({"head.modulation": torch.ones(1, 2, 4)}, source)
    assert "update ComfyUI" in command(*arguments, "--comfyui", COMFYUI, "--force")[2]


def test_v_prediction_is_kept(unets, save, caplog):
    model = stock_model(weights_of("sdxl") | {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)})
    found = reloaded(*save(unets, "Q8_0", model=model)).model
    assert found.model_type.name == "V_PREDICTION" and found.model_sampling.zsnr
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("name", marks.everyday(ARCHITECTURES, ["z-image", "sd3.5"]))
def test_each_architecture_through_the_node_the_command_and_export(
    name, unets, save, command, monkeypatch, tmp_path, caplog
):
    architecture = ARCHITECTURES[name]
    weights = architecture.weights(monkeypatch)
    save_file(weights, source := tmp_path / "source.safetensors", {"config": "{}"})
    stock = comfy.sd.load_diffusion_model(str(source))
    expected = architecture.sample(stock)
    assert command("quantize", source, "-o", unets / "q.gguf", "--type", "Q8_0")[0] == 0
    ours = reloaded("q.gguf")
    assert ours.model.model_config.unet_config == stock.model.model_config.unet_config
    assert any(map(is_quantized, ours.model.parameters()))
    assert error(found := architecture.sample(ours), expected) < 0.06
    exported = tmp_path / "exported.safetensors"
    assert command("export", unets / "q.gguf", "-o", exported, "--dtype", "float32")[0] == 0
    assert error(architecture.sample(comfy.sd.load_diffusion_model(str(exported))), found) < 1e-5
    assert error(architecture.sample(reloaded(*save(unets, model=stock))), expected) < 1e-5
    assert warnings_in(caplog) == []


def test_the_sources_metadata_is_kept(unets, save):
    model = Model.of(weights_of("wan"), "wan").quantized()
    model.metadata["config"] = '{"transformer": {"eps": 1e-05}}'
    (file,) = save(unets, "Q8_0", model=reloaded(model.write(unets / "m.gguf").name))
    assert read_gguf(unets / file).metadata["config"] == model.metadata["config"]


@pytest.mark.skipif("COMFYUI_GGUF_PATH" not in os.environ, reason="needs COMFYUI_GGUF_PATH")
@pytest.mark.parametrize("mix", ["Q8_0", "Q4_K_M", "IQ4_XS", "Q3_K_M"])
@pytest.mark.parametrize("name", MODELS)
@marks.other_programs
def test_comfyui_gguf_loads_ours(name, mix, unets, command, monkeypatch, tmp_path):
    package = types.ModuleType("peer")
    package.__path__ = [os.environ["COMFYUI_GGUF_PATH"]]
    monkeypatch.setitem(sys.modules, "peer", package)
    save_file(
        {key: w.bfloat16() for key, w in weights_of(name).items()}, tmp_path / "m.safetensors"
    )
    assert (
        command("quantize", tmp_path / "m.safetensors", "-o", unets / "m.gguf", "--type", mix)[0]
        == 0
    )
    assert read_gguf(unets / "m.gguf").architecture == name
    ours = run(reloaded("m.gguf"), name)
    (theirs,) = importlib.import_module("peer.nodes").UnetLoaderGGUF().load_unet("m.gguf")
    assert error(run(theirs, name), ours) < 2e-3  # It dequantizes in float16.


def tuned(clip):
    lora = lora_for(clip.cond_stage_model.state_dict(), 1, "text_encoders.")
    lora = {key: value for key, value in lora.items() if any(n in key for n in (".v.", "v_proj"))}
    lora = {key: value for key, value in lora.items() if ".vis" not in key and "audio" not in key}
    return comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]


def encoded(clip):
    comfy.model_management.load_models_gpu([clip.patcher], force_full_load=True)
    if hasattr(parts(clip).transformer, "model"):
        return through_the_model(clip, [2, 9, 20, 30])
    return conditioning(clip)


@pytest.mark.parametrize("name", marks.everyday(CASES, ["t5-base", "gemma2", "qwen3.5"]))
def test_each_encoder_from_gguf_with_a_lora(name, encoders, monkeypatch, save):
    case = CASES[name]
    source = case.install(encoders, monkeypatch)
    plain = load(case.type)
    clip = tuned(plain)
    (file,) = save(encoders, clip=clip)
    expected = encoded(clip)
    assert error(encoded(load(case.type, file)), expected) < 1e-3 < error(encoded(plain), expected)
    before, after = (identify(read_gguf(path)) for path in (source, encoders / file))
    if after.family:
        assert after.family is before.family
        assert after.file.tensors.keys() == {
            n for n in before.file.tensors if not n.startswith("dec.")
        }


@pytest.mark.parametrize(
    "name",
    marks.everyday(
        ["umt5-base", "gemma2", "gemma3-4b", "qwen2.5", "qwen2.5-vl", "t5-base"],
        ["gemma2", "qwen2.5", "t5-base"],
    ),
)
def test_an_encoder_from_the_stock_loader(name, encoders, monkeypatch, save):
    """Its config and tokenizer come from ComfyUI."""
    case = CASES[name]
    # ComfyUI's own vocabularies need tables of their real length.
    rows = {"qwen2.5": 151936, "qwen2.5-vl": 151936, "t5-base": 32128}.get(name)
    if rows:
        longer = {"token_embd|^output.weight": lambda shape: (rows, shape[1])}
        configs = {
            path: fields | {"vocab_size": rows} if "vocab_size" in fields else fields
            for path, fields in case.configs.items()
        }
        case = replace(case, configs=configs, grow=lambda _: CASES[name].model().resized(longer))
    weights = densified(gguf_clip_loader(case.install(encoders, monkeypatch)))
    clip = tuned(stock_clip([weights], case.type))
    (file,) = save(encoders, clip=clip)
    assert (
        identify(read_gguf(encoders / file)).family
        is identify(read_gguf(encoders / "model.gguf")).family
    )
    assert error(encoded(load(case.type, file)), encoded(clip)) < 1e-4


def test_a_stock_encoder_whose_names_comfyui_changed_is_refused(encoders, monkeypatch, save):
    case = CASES["qwen3-vl-4b"]
    clip = stock_clip([densified(gguf_clip_loader(case.install(encoders, monkeypatch)))], case.type)
    with pytest.raises(GGUFError, match="only if it was loaded from a GGUF"):
        save(encoders, clip=clip)


@marks.matrix
def test_each_of_two_encoders_gets_a_file(encoders, monkeypatch, save):
    clip = tuned(load_for_flux(encoders, monkeypatch))
    files = save(encoders, clip=clip)
    assert files == ["tuned_clip_l_F32_00001_.gguf", "tuned_t5xxl_F32_00001_.gguf"]
    (again,) = DualCLIPLoaderGGUF().load_clip(*files, "flux")
    assert error(conditioning(again), conditioning(clip)) < 1e-3


def test_calibration(encoders, monkeypatch, save):
    clip = Subject.of_t5(encoders, monkeypatch).both[0]
    files = [save(encoders, "Q4_0", name, clip=clip, calibrate=name == "b")[0] for name in "ab"]
    plain, calibrated = (
        error(conditioning(load("stable_audio", f)), conditioning(clip)) for f in files
    )
    assert calibrated < plain


def test_another_packs_weights_are_refused(unets, save):
    class TheirTensor(torch.Tensor):
        pass

    model = stock_model(weights_of("wan"))
    layer = model.model.diffusion_model.blocks[0].self_attn.q
    layer.weight = torch.nn.Parameter(layer.weight.as_subclass(TheirTensor), requires_grad=False)
    with pytest.raises(GGUFError, match="another pack's format"):
        save(unets, model=model)


@pytest.mark.parametrize(
    "name",
    marks.everyday(
        ["ministral", "qwen3-vl-4b", "qwen3.5", "gemma4-e2b", "gpt-oss"], ["ministral", "gpt-oss"]
    ),
)
def test_comfyuis_file_of_another_family_keeps_its_names(
    name, encoders, monkeypatch, command, tmp_path
):
    case, source = CASES[name], tmp_path / "encoder.safetensors"
    command("export", case.install(encoders, monkeypatch), "-o", source, "--dtype", "float32")
    assert command("quantize", source, "-o", encoders / "q.gguf", "--type", "Q8_0")[0] == 0
    assert read_gguf(encoders / "q.gguf").architecture == "comfyui"
    assert error(encoded(load(case.type, "q.gguf")), encoded(load(case.type))) < 0.04


def test_a_patch_of_the_tower_that_is_left_out_fails_the_node(encoders, monkeypatch, save, caplog):
    CASES["qwen2.5-vl"].install(encoders, monkeypatch)
    clip = load("qwen_image").clone()
    weights = clip.cond_stage_model.state_dict()
    keys = [next(key for key in weights if part in key) for part in ("visual.blocks", "v_proj")]
    save(encoders, clip=clip)
    assert "vision tower is left out" in caplog.text
    clip.add_patches({key: (torch.ones(weights[key].shape),) for key in keys})
    with pytest.raises(GGUFError, match=f"no file can hold the patches of {keys[0]},"):
        save(encoders, clip=clip)
