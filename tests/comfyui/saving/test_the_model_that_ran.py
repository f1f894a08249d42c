"""Save as GGUF writes what ran, fails where no file can, and adds nothing to its source."""

from dataclasses import replace

import comfy.hooks
import comfy.sd
import comfy.utils
import folder_paths
import pytest
import torch
from comfy.patcher_extension import PatcherInjection
from comfy_extras.nodes_freelunch import FreeU
from comfy_extras.nodes_model_advanced import ModelSamplingSD3
from safetensors.torch import save_file

from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import SaveAsGGUF, UnetLoaderGGUF
from support.diffusion import lora_for, run, stock_model, weights_of
from support.encoders import load, parts
from support.files import Model, densified, error
from support.logs import warnings_in
from support.metadata import OWN, PRIVATE
from support.originals import seeded
from support.shrunk import CASES, comfy_encoder, conditioning, small_clip, stock_clip
from support.twins import Subject
from support.versions import comfyui_lacks, comfyui_module

LAYER = "diffusion_model.double_blocks.0.img_attn.proj"


def reloaded(name):
    return UnetLoaderGGUF().load_unet(name)[0]


def bypassed(model, clip, lora, strength=0.7):
    comfyui_module("comfy.weight_adapter.bypass")
    return comfy.sd.load_bypass_lora_for_models(model, clip, lora, strength, strength)


def on_one_layer(**shapes):
    return {
        f"{LAYER}.{key}": seeded(key, shape) * 3 if shape else torch.tensor(1.5)
        for key, shape in shapes.items()
    }


@pytest.mark.parametrize("which", [0, 1], ids=["from gguf", "from stock"])
@pytest.mark.parametrize("name", ["flux", "sdxl"])
def test_a_bypass_lora_over_a_plain_one(name, which, unets, save):
    base = Subject.of_model(name, unets)
    plain = base.patched(base.lora(1), 1.0).both[which]
    model, _ = bypassed(plain, None, base.lora(2))
    without, expected = run(plain, name), run(model, name)
    assert error(run(reloaded(*save(unets, model=model)), name), expected) < 1e-4
    assert error(without, expected) > 1e-2 and error(run(model, name), expected) < 1e-6


@pytest.mark.parametrize(
    "shapes",
    [
        {"lora_up.weight": (256, 4), "lora_down.weight": (4, 256), "dora_scale": (256, 1)},
        {"lokr_w1": (8, 8), "lokr_w2": (32, 32)},
        {"lokr_w1": (8, 8), "lokr_w2_a": (32, 4), "lokr_w2_b": (4, 32), "alpha": ()},
        {
            "lokr_w1_a": (8, 2),
            "lokr_w1_b": (2, 8),
            "lokr_w2_a": (32, 4),
            "lokr_w2_b": (4, 32),
            "alpha": (),
        },
        {"lokr_w1": (8, 8), "lokr_w2": (32, 32), "alpha": ()},
        {f"hada_w{n}_{x}": shape for n in "12" for x, shape in (("a", (256, 4)), ("b", (4, 256)))},
    ],
    ids=[
        "dora",
        "lokr",
        "lokr of one pair",
        "lokr of two pairs",
        "lokr with alpha",
        "loha",
    ],
)
def test_other_adapters_are_saved_as_a_bypass_runs_them(shapes, flux, unets, save):
    model, _ = bypassed(flux.both[0], None, on_one_layer(**shapes))
    without, expected = flux.run(), run(model, "flux")
    found = run(reloaded(*save(unets, model=model)), "flux")
    assert error(found, expected) < error(without, expected) / 100


def test_a_bypass_that_turns_the_bias_too_fails_the_node(flux, unets, save, tmp_path):
    model, _ = bypassed(flux.both[0], None, on_one_layer(oft_blocks=(8, 32, 32)))
    with pytest.raises(GGUFError, match=r"bypass LoRA on .*proj\.weight.*Load LoRA"):
        save(unets, model=model)
    assert not any(path.is_file() for path in tmp_path.glob("output/**/*"))


def test_a_bypass_lora_on_a_text_encoder(encoders, monkeypatch, save):
    t5 = Subject.of_t5(encoders, monkeypatch)
    lora = {key: value for key, value in t5.lora(1).items() if "DenseReluDense" in key}
    _, clip = bypassed(None, t5.both[0], lora)
    without, expected = conditioning(t5.both[0]), conditioning(clip)
    found = conditioning(load("stable_audio", *save(encoders, clip=clip)))
    assert error(found, expected) < 1e-4 < 1e-2 < error(without, expected)


def with_a_hook(model):
    hooks = comfy.hooks.create_hook_lora(lora_for(weights_of("flux"), 1), 1, 0)
    model.register_all_hook_patches(
        hooks,
        comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Model),
        {},
        comfy.hooks.HookGroup(),
    )


PATCHES = {
    "a hook LoRA": with_a_hook,
    "wraps the weights": lambda model: model.add_weight_wrapper(f"{LAYER}.weight", lambda w: 2 * w),
    "injected as theirs": lambda model: model.set_injections("theirs", [PatcherInjection(id, id)]),
    f"in place of {LAYER}": lambda model: model.add_object_patch(LAYER, torch.nn.Identity()),
    "attn1_patch": lambda model: model.set_model_attn1_patch(id),
    "the model patches dit": lambda model: model.set_model_patch_replace(id, "dit", "block", 0),
}


@pytest.mark.parametrize("what", PATCHES)
def test_a_patch_that_no_file_can_hold_fails_the_node(what, flux, unets, save, tmp_path):
    PATCHES[what](model := flux.both[0].clone())
    with pytest.raises(GGUFError, match=f"no file can hold .*{what}"):
        save(unets, model=model)
    assert not (tmp_path / "output").exists()


def test_the_hooks_of_an_earlier_sampling_are_not_the_models(flux, unets, save):
    expected = flux.run()
    flux.with_hooks(0, (1.0, 0.5))
    assert error(run(reloaded(*save(unets, model=flux.both[0])), "flux"), expected) < 1e-5


def test_freeu_fails_the_node(unets, save):
    (model,) = FreeU().execute(stock_model(weights_of("sdxl")), 1.1, 1.2, 0.9, 0.2)
    with pytest.raises(GGUFError, match="output_block_patch"):
        save(unets, model=model)


def test_another_clones_layer_is_not_saved(flux, unets, save):
    expected, other = flux.run(1), flux.both[1].clone()
    other.add_object_patch(LAYER, torch.nn.Linear(256, 256))
    patched = run(other, "flux")
    (file,) = save(unets, model=flux.both[1])
    assert torch.equal(run(other, "flux"), patched)
    assert error(run(reloaded(file), "flux"), expected) < 1e-5 < error(patched, expected)


def test_settings_are_a_note_in_the_output(flux, encoders, monkeypatch, tmp_path):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    (model,) = ModelSamplingSD3().patch(flux.both[0], 3.0)
    model.set_model_sampler_post_cfg_function(id)
    model.add_object_patch(LAYER, torch.compile(model.get_model_object(LAYER)))
    clip = Subject.of_t5(encoders, monkeypatch).both[0].clone()
    assert "without" not in SaveAsGGUF().save("Q8_0", "a", flux.both[0], clip)[0]
    clip.clip_layer(-2)
    of_model, of_clip = SaveAsGGUF().save("Q8_0", "a", model, clip)[0].splitlines()
    assert "without the settings ModelSampling, sampler_post_cfg_function. " in of_model
    assert "without the settings CLIP Set Last Layer. " in of_clip


@pytest.mark.parametrize(
    "markers",
    [
        {"edm_mean": torch.ones(1, 4, 1, 1), "edm_std": torch.ones(1, 4, 1, 1)},
        {"edm_vpred.sigma_max": torch.tensor(64.0), "edm_vpred.sigma_min": torch.tensor(0.125)},
        {"edm_vpred.sigma_max": torch.tensor(32.0)},
    ],
    ids=["playground", "cosxl", "no minimum"],
)
def test_an_edm_model_keeps_its_markers(markers, unets, save, caplog):
    model = stock_model(weights_of("sdxl") | markers)
    found, expected = reloaded(*save(unets, "Q8_0", model=model)).model, model.model
    assert found.model_type == expected.model_type and "EDM" in found.model_type.name
    assert type(found.latent_format) is type(expected.latent_format)
    assert torch.equal(found.model_sampling.sigmas, expected.model_sampling.sigmas)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("source", ["gguf", "safetensors"])
def test_no_workflow_is_saved(source, unets, save, tmp_path):
    if source == "gguf":
        file = Model.of(weights_of("wan"), "wan")
        file.metadata |= PRIVATE | OWN
        model = reloaded(file.write(unets / "m.gguf").name)
    else:
        save_file(weights_of("wan"), path := tmp_path / "m.safetensors", PRIVATE | OWN)
        model = comfy.sd.load_diffusion_model(str(path))
    path = unets / save(unets, "Q8_0", model=model)[0]
    assert b"PRIVATE" not in path.read_bytes()
    # ComfyUI 0.8.0 does not record the file that it loaded.
    if getattr(model, "cached_patcher_init", None):
        assert read_gguf(path).metadata.items() >= OWN.items()


def weights_with_comfyuis_vocabulary(name, encoders, monkeypatch):
    case, longer = CASES[name], {"token_embd|^output.weight": lambda shape: (151936, shape[1])}
    configs = {
        path: fields | {"vocab_size": 151936} if "vocab_size" in fields else fields
        for path, fields in case.configs.items()
    }
    case = replace(case, configs=configs, grow=lambda _: CASES[name].model().resized(longer))
    return densified(gguf_clip_loader(case.install(encoders, monkeypatch, projector=False)))


def test_the_head_that_the_stock_loader_drops(encoders, monkeypatch, save, tmp_path, caplog):
    """It comes from the model's file. Where that is unknown, the saved file does not generate."""
    comfy_encoder("llama.BaseGenerate")
    weights = weights_with_comfyuis_vocabulary("qwen2.5-vl", encoders, monkeypatch)
    save_file(weights, path := tmp_path / "m.safetensors")
    options = dict(clip_type=comfy.sd.CLIPType.QWEN_IMAGE, model_options={"dtype": torch.float32})
    clip, x = comfy.sd.load_clip([str(path)], **options), seeded("x", (1, 1, 32))
    logits = parts(load("qwen_image", *save(encoders, clip=clip))).transformer.logits(x)
    assert error(logits, x @ weights["lm_head.weight"].T) < 1e-5
    headless = load("qwen_image", *save(encoders, clip=stock_clip([weights], "qwen_image")))
    with pytest.raises(GGUFError, match="needs the output head"):
        parts(headless).transformer.logits(x)
    assert sum("cannot generate text" in text for text in warnings_in(caplog)) == 1


@pytest.mark.parametrize("is_tuned", [False, True], ids=["a copy", "tuned from a copy"])
def test_only_an_exact_copy_of_the_embedding_is_no_head(is_tuned, encoders, monkeypatch, save):
    comfy_encoder("llama.BaseGenerate")
    weights = weights_with_comfyuis_vocabulary("qwen2.5", encoders, monkeypatch)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (1.01 if is_tuned else 1)
    save_file(weights, path := encoders / "m.safetensors")
    clip = comfy.sd.load_clip([str(path)], model_options={"dtype": torch.float32})
    (file,) = save(encoders, clip=clip)
    assert ("output.weight" in read_gguf(encoders / file).tensors) == is_tuned


@pytest.mark.parametrize("stray", [0.0, torch.nan, 0.25])
def test_a_layer_that_the_source_never_had_is_not_written(
    stray, encoders, monkeypatch, save, tmp_path
):
    weights = small_clip(monkeypatch, 3)
    del weights["text_projection.weight"]
    save_file(weights, path := tmp_path / "clip.safetensors")
    clip = (
        comfy.sd.load_clip([str(path)]) if stray > 0 else stock_clip([weights], "stable_diffusion")
    )
    if stray > 0 and not getattr(clip.patcher, "cached_patcher_init", None):
        comfyui_lacks("cached_patcher_init")
    parts(clip).transformer.text_projection.weight.data.fill_(stray)
    (file,) = save(encoders, clip=clip)
    assert read_gguf(encoders / file).tensors.keys() == weights.keys()
