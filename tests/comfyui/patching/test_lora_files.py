"""Load LoRA (GGUF), against ComfyUI's own loader on the dense twin."""

import shutil

import comfy.sd
import numpy as np
import pytest
import torch
from gguf import GGUFValueType as Value

from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.families.detect import identify
from lazygguf.nodes import CLIPLoaderGGUF, InspectGGUF, LoadLoraGGUF
from lazygguf.weights.lora import read_lora_tensors, undo_lora_conversion
from support import marks
from support.architectures import as_ggml_writes
from support.diffusion import lora_for, run, weights_of
from support.files import Model, error
from support.logs import warnings_in
from support.originals import FIXTURES, LORAS, comfy_key, peft_lora, seeded
from support.shrunk import CASES, conditioning
from support.twins import Subject

ADAPTER = {"general.type": "adapter", "adapter.type": "lora"}


def applied(subject, strength=0.7):
    if subject.name == "t5":
        ours = LoadLoraGGUF().load("l.gguf", 0, strength, clip=subject.both[0])[1]
    else:
        ours = LoadLoraGGUF().load("l.gguf", strength, 0, model=subject.both[0])[0]
    return Subject(subject.name, [ours]).run()


def check(subject, dense, strength=0.7):
    expected = subject.patched(dense, strength).run(1)
    assert (
        error(applied(subject, strength), expected) < 1e-5 < 1e-2 < error(subject.run(), expected)
    )


def test_with_the_names_of_its_safetensors_file(subject, loras, caplog):
    lora = {key: torch.atleast_1d(tensor) for key, tensor in subject.lora(1).items()}
    model = Model.of(lora, "pig").quantized()
    model.write(loras / "l.gguf")
    check(subject, model.dense())
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("name", marks.everyday(["flux", "sdxl"], ["sdxl"]))
def test_a_dora_of_rank_1_as_stable_diffusion_cpp_writes_it(name, unets, loras):
    weights = weights_of(name)
    lora = {key: torch.atleast_1d(each) for key, each in lora_for(weights, 1, rank=1).items()}
    for key, weight in weights.items():
        if key.endswith(".weight") and weight.ndim in (2, 4):
            scales = seeded(key + "scales", (weight.shape[1],))
            lora[f"diffusion_model.{key[:-7]}.dora_scale"] = scales.view(
                1, -1, *[1, 1][: weight.ndim - 2]
            )
    model, dense = as_ggml_writes(lora)
    model.write(loras / "l.gguf")
    check(Subject.of_model(name, unets), dense)


@pytest.mark.parametrize(("prefix", "alpha"), [("", 2.0), ("diffusion_model.", 0.0)])
def test_an_adapter_with_comfyuis_names_as_molbal_has_it(prefix, alpha, flux, loras, caplog):
    lora, factors = lora_for(weights_of("flux"), 1), {}
    for key, tensor in lora.items():
        name = prefix + key.removeprefix("diffusion_model.")
        if not key.endswith("alpha"):
            name = name.replace("lora_down.weight", "weight.lora_a")
            factors[name.replace("lora_up.weight", "weight.lora_b")] = tensor
    model = Model.of(factors, "flux")
    model.metadata = ADAPTER | {"adapter.lora.alpha": (alpha, Value.FLOAT32)}
    model.write(loras / "l.gguf")
    check(flux, {key: each for key, each in lora.items() if alpha or not key.endswith("alpha")})
    assert warnings_in(caplog) == []


def differences_in_comfyui(name):
    differences = peft_lora(name)[1].items()
    return {comfy_key(name, key).removesuffix(".weight"): each for key, each in differences}


@pytest.mark.parametrize("name", LORAS)
def test_llama_cpps_adapter_changes_each_weight_as_the_original_does(name):
    file, base = read_gguf(FIXTURES / f"lora/{name}.gguf"), read_gguf(FIXTURES / f"{name}.gguf")
    lora = undo_lora_conversion(file, read_lora_tensors(file), identify(base).family, base, "")
    expected = differences_in_comfyui(name)
    assert {key.rpartition(".lora_")[0] or key.rpartition(".")[0] for key in lora} == set(expected)
    for layer, difference in expected.items():
        if (found := lora.get(f"{layer}.diff")) is None:
            up, down = lora[f"{layer}.lora_up.weight"], lora[f"{layer}.lora_down.weight"]
            found = lora[f"{layer}.alpha"] / len(down) * up @ down
        assert error(found, difference) < 1e-6, layer


def test_llama_cpps_adapter_on_its_encoder(encoders, loras, flux, monkeypatch, caplog):
    shutil.copy(FIXTURES / "lora/gemma2.gguf", loras / "l.gguf")
    CASES["gemma2"].install(encoders, monkeypatch)
    (clip,) = CLIPLoaderGGUF().load_clip("model.gguf", CASES["gemma2"].type)
    caplog.clear()
    differences = differences_in_comfyui("gemma2").items()
    dense = {f"text_encoders.gemma2_2b.transformer.{key}.diff": each for key, each in differences}
    expected = conditioning(comfy.sd.load_lora_for_models(None, clip, dense, 0, 0.7)[1])
    found = conditioning(LoadLoraGGUF().load("l.gguf", 1, 0.7, clip=clip)[1])
    assert error(found, expected) < 1e-5 < 1e-2 < error(conditioning(clip), expected)
    assert warnings_in(caplog) == []
    report = " ".join(InspectGGUF().inspect("l.gguf")[0].split())
    assert "Load LoRA (GGUF)" in report and "a GGUF file of the text encoder" in report
    with pytest.raises(GGUFError, match=r"architecture 'gemma2'.*CLIPLoader \(GGUF\)"):
        applied(flux)


def test_tensors_without_a_place_are_named(flux, loras, caplog):
    lora = lora_for({"img_in.weight": weights_of("flux")["img_in.weight"]}, 1)
    extra = {"other.weight": torch.ones(8, 8)}
    Model.of(lora | lora_for(extra, 1) | lora_for(extra, 1, "lora_te1_")).write(loras / "l.gguf")
    check(flux, lora)
    (warning,) = warnings_in(caplog)
    assert "no place for diffusion_model.other.alpha" in warning and "lora_te1" not in warning


def of_img_in(**shapes):
    return Model.of(
        {f"diffusion_model.img_in.{part}": seeded(part, shape) for part, shape in shapes.items()}
    )


@pytest.mark.parametrize(
    "shapes",
    [
        dict(lokr_w1=(4, 4), lokr_w2_a=(64, 2), lokr_w2_b=(2, 16)),
        dict(hada_w1_a=(256, 2), hada_w1_b=(2, 64), hada_w2_a=(256, 2), hada_w2_b=(2, 64)),
        dict(diff=(256, 64), diff_b=(256,)),
    ],
    ids=["LoKr", "LoHa", "differences"],
)
def test_other_kinds(shapes, flux, loras):
    of_img_in(**shapes).write(loras / "l.gguf")
    check(flux, of_img_in(**shapes).dense())


def test_diffusers_names_for_a_part_of_a_fused_weight(flux, loras):
    lora = lora_for(
        {"transformer_blocks.0.attn.to_k.weight": torch.ones(256, 256)}, 1, "transformer."
    )
    Model.of({key: each * 4 for key, each in lora.items()}).write(loras / "l.gguf")
    check(flux, {key: each * 4 for key, each in lora.items()})


def test_a_difference_that_has_lost_an_axis(unets, loras):
    model, dense = as_ggml_writes(
        {"diffusion_model.patch_embedding.diff": seeded("diff", (128, 16, 1, 2, 2))}
    )
    model.write(loras / "l.gguf")
    check(Subject.of_model("wan", unets), dense)


def wider_lora():
    return Model.of(lora_for({"img_in.weight": torch.ones(512, 64)}, 1))


def damaged_lora():
    model = Model.of(lora_for(weights_of("flux"), 1))
    model.tensors["diffusion_model.img_in.lora_up.weight"][3] = np.nan
    return model


HALF = {"img_in.weight.lora_a": np.ones((4, 64), np.float32)}
REFUSED = {
    r"none of its tensors": lambda: Model.of(lora_for(weights_of("wan"), 1)),
    r"a model of another size.*img_in.*\(512, 64\).*\(256, 64\)": wider_lora,
    r"img_in.*\(128, 64\)": lambda: of_img_in(lokr_w1=(4, 4), lokr_w2_a=(32, 2), lokr_w2_b=(2, 16)),
    r"img_in.*\(256, 32\)": lambda: of_img_in(hada_w1_a=(256, 2), hada_w1_b=(2, 32)),
    r"img_in\.diff_b.*\(64,\)": lambda: of_img_in(diff_b=(64,)),
    r"img_in\.lora_up\.weight": damaged_lora,
    r"only one of the two factors of img_in": lambda: Model("flux", ADAPTER, HALF),
    r"activated LoRA": lambda: Model("x", ADAPTER | {"adapter.alora.invocation_tokens": [1]}, HALF),
    r"a diffusion model, not a LoRA": lambda: Model.of(weights_of("flux")),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(words, flux, loras):
    REFUSED[words]().write(loras / "l.gguf")
    with pytest.raises(GGUFError, match=rf"l\.gguf.*{words}"):
        applied(flux)


def test_a_strength_of_0_changes_nothing_and_nothing_connected_is_refused(flux, loras):
    Model.of(flux.lora(1)).write(loras / "l.gguf")
    model, _ = LoadLoraGGUF().load("l.gguf", 0, 0, model=flux.both[0])
    assert torch.equal(run(model, "flux"), flux.run())
    report = InspectGGUF().inspect("l.gguf")[0]
    assert "with the model that it was trained for" in report and "Move it" not in report
    with pytest.raises(GGUFError, match="neither a model nor a clip"):
        LoadLoraGGUF().load("l.gguf")
