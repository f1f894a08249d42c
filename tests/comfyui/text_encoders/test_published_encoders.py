"""Encoders as other tools and other people publish them."""

import functools
import os

import comfy.sd
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.comfyui.text_encoders.state_dicts import read_state_dicts
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import CLIPLoaderGGUF, DualCLIPLoaderGGUF
from lazygguf.quant.mapped import is_mapped
from lazygguf.quant.tensor import is_quantized, packed_bytes
from support import marks
from support.diffusion import lora_for
from support.encoders import IMAGE, load, parts, through_the_model, with_image
from support.files import Model, densified, error
from support.logs import warnings_in
from support.ollama import as_ollama
from support.originals import comfy_weights, projector_of
from support.shrunk import (
    CASES,
    LM,
    VOCABULARY,
    comfy_encoder,
    conditioning,
    deeper,
    fitted,
    generated,
    override,
    stock_clip,
    wide,
)
from support.skipping import assert_same_conditioning

TEXT = [2, 9, 20, 30]


@pytest.mark.parametrize(
    "name", marks.everyday(["gemma3-4b", "qwen2.5-vl", "qwen3-vl-8b", "qwen3.5"], ["gemma3-4b"])
)
def test_ollamas_file_sees_as_llama_cpps_two_do(name, encoders, monkeypatch):
    case = CASES[name]
    case.shrink_comfyui(monkeypatch)
    case.model().write(encoders / "theirs/model.gguf")
    (encoders / "theirs/eyes.gguf").write_bytes(projector_of(case.fixture).read_bytes())
    as_ollama(case.fixture, case.model()).write(encoders / "model.gguf")
    expected = through_the_model(load(case.type, "theirs/model.gguf"), with_image())
    assert error(through_the_model(load(case.type), with_image()), expected) < 1e-5


def with_rows(model, count):
    for name in {"token_embd.weight", "output.weight"} & model.tensors.keys():
        model.tensors[name] = np.resize(model.tensors[name], (count, model.tensors[name].shape[1]))
    return model


@pytest.mark.parametrize("qtype", [Type.Q8_0, Type.F32], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize(
    "name",
    marks.everyday(["qwen3-0.6b", "qwen3-vl-8b", "gemma2", "t5-base"], ["gemma2", "t5-base"]),
)
@pytest.mark.parametrize("change", [-2, 2])
def test_a_table_of_another_length(name, qtype, change, encoders, monkeypatch, caplog):
    case = CASES[name]
    case.shrink_comfyui(monkeypatch)
    rows = len(case.model().tensors["token_embd.weight"]) + change
    case.model().quantized(qtype).write(encoders / "usual.gguf")
    with_rows(case.model(), rows).quantized(qtype).write(encoders / "model.gguf")
    clip = load(case.type)
    assert torch.equal(conditioning(clip), conditioning(load(case.type, "usual.gguf")))
    assert warnings_in(caplog) == []
    if change < 0:
        assert through_the_model(clip, [2, rows - 1]).isfinite().all()
        with pytest.raises(GGUFError, match=rf"model\.gguf: .* token {rows}, .* only {rows} rows"):
            through_the_model(clip, [2, rows])


def test_a_much_shorter_table_is_pointed_out_and_generates_only_its_tokens(
    encoders, monkeypatch, caplog
):
    case = CASES["qwen3-vl-8b"]
    case.shrink_comfyui(monkeypatch)
    with_rows(case.model(), 40).quantized().write(encoders / "model.gguf")
    assert max(generated(load(case.type))) < 40
    assert ["model.gguf has 40 tokens" in warning for warning in warnings_in(caplog)] == [True]


def test_a_t5_with_another_vocabulary_is_still_refused(encoders, monkeypatch):
    CASES["t5-base"].shrink_comfyui(monkeypatch)
    with_rows(CASES["t5-base"].model(), 4000).write(encoders / "model.gguf")
    with pytest.raises(GGUFError, match=r"shared\.weight has the shape"):
        load("stable_audio")


def test_qwen3_vl_under_lumina2_is_z_images_encoder(encoders, monkeypatch, caplog):
    model = CASES["qwen3-4b"].model().quantized()
    CASES["qwen3-4b"].shrink_comfyui(monkeypatch)
    expected = stock_clip(
        [densified(gguf_clip_loader(model.write(encoders / "a.gguf")))], "lumina2"
    )
    metadata = {key.replace("qwen3.", "qwen3vl."): value for key, value in model.metadata.items()}
    Model("qwen3vl", metadata, model.tensors).write(encoders / "model.gguf")
    assert error(conditioning(load("lumina2")), conditioning(expected)) < 1e-5


@pytest.fixture
def qwen3_vl_4b(encoders, monkeypatch):
    """With its projector, and with the RoPE base of the published model."""
    case = CASES["qwen3-vl-4b"]
    case.install(encoders, monkeypatch)
    deeper(case.model()).set(rope__freq_base=5e6).quantized().write(encoders / "model.gguf")
    override(monkeypatch, comfy_encoder("llama.Qwen3VL_4BConfig"), {"num_hidden_layers": 3})
    CASES["qwen3-4b"].shrink_comfyui(monkeypatch)


def test_a_projector_in_the_folder_does_not_change_z_images_conditioning(qwen3_vl_4b, encoders):
    weights = densified(gguf_clip_loader(encoders / "model.gguf", None))
    stock = stock_clip([{k: w for k, w in weights.items() if "visual" not in k}], "lumina2")
    lora = lora_for(stock.cond_stage_model.state_dict(), 1, "text_encoders.")
    ours = load("lumina2")
    assert ours.tokenize("a fox", images=[IMAGE]) == stock.tokenize("a fox")
    generated(ours)  # That must leave no trace.
    for clip in (ours, load("lumina2", mmproj="none")):
        assert error(conditioning(clip), conditioning(stock)) < 1e-5
        tuned = [comfy.sd.load_lora_for_models(None, each, lora, 0, 1)[1] for each in (clip, stock)]
        assert error(*map(conditioning, tuned)) < 1e-5


def logits_of_text_generate(clip, image):
    """Of the first token, for the arguments that the node gives."""
    tokens = fitted(clip.tokenize("a cat", image=image, skip_template=False, min_length=1))
    root, seen = parts(clip).transformer, []
    root.logits = lambda x: seen.append(type(root).logits(root, x)) or seen[-1]
    clip.generate(tokens, do_sample=False, max_length=1)
    return seen[0]


def test_z_images_encoder_generates_as_qwen3_vl(qwen3_vl_4b, encoders, caplog):
    stock = stock_clip([densified(gguf_clip_loader(encoders / "model.gguf"))], "lumina2")
    clip = load("lumina2")
    for image in (IMAGE, None):
        assert error(*(logits_of_text_generate(each, image) for each in (clip, stock))) < 1e-5
    assert "set up to generate" not in caplog.text
    with pytest.raises(GGUFError, match="an image needs this encoder's projector"):
        logits_of_text_generate(load("lumina2", mmproj="none"), IMAGE)
    load("stable_diffusion")
    assert any("For Z-Image, choose lumina2" in warning for warning in warnings_in(caplog))


def damaged(tower):
    tower.tensors["mm.0.bias"][0] = np.nan
    return tower


@pytest.mark.parametrize(
    "edit", [damaged, lambda tower: tower.resized({r"mm\.0\.": lambda s: (s[0] * 2, *s[1:])})]
)
def test_a_faulty_projector_in_the_folder_does_not_stop_the_text(
    edit, encoders, monkeypatch, caplog
):
    CASES["qwen2.5-vl"].install(encoders, monkeypatch, projector=False)
    expected = conditioning(load("qwen_image"))
    edit(Model.fixture("mmproj/qwen2.5-vl")).write(encoders / "eyes.gguf")
    caplog.clear()
    assert torch.equal(conditioning(load("qwen_image")), expected)
    assert any("eyes.gguf is left out" in warning for warning in warnings_in(caplog))
    with pytest.raises(GGUFError):
        load("qwen_image", mmproj="eyes.gguf")


def test_a_folder_that_cannot_be_listed(encoders, monkeypatch):
    CASES["qwen2.5-vl"].install(encoders, monkeypatch)
    expected = conditioning(load("qwen_image", mmproj="none"))

    def refuse(path, listdir=os.listdir):
        if str(path) == str(encoders):
            raise PermissionError(13, "Permission denied", path)
        return listdir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", refuse)
        stamps = [CLIPLoaderGGUF.IS_CHANGED(clip_name="model.gguf") for _ in range(2)]
        clip = load("qwen_image")
    assert stamps[0] == stamps[1] != "" and torch.equal(conditioning(clip), expected)


def test_a_tensor_that_an_encoder_with_original_names_has_no_place_for(
    encoders, monkeypatch, caplog
):
    CASES["t5-base"].shrink_comfyui(monkeypatch)
    extra = dict.fromkeys(("decoder.final_layer_norm.weight", "encoder.gate.weight"), torch.ones(4))
    Model.of(comfy_weights("t5-v1.0") | extra).write(encoders / "model.gguf")
    load("stable_audio")
    (warning,) = warnings_in(caplog)
    assert "no place for encoder.gate.weight, which" in warning


@pytest.mark.parametrize("qtype", [Type.Q8_0, Type.F16, Type.F32], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize(
    "name", ["llama", "qwen2.5-vl", "qwen3-vl", "qwen3.5", "gemma3", "gpt-oss", "t5"]
)
def test_every_matrix_of_a_block_stays_in_the_map(name, qtype, tmp_path, monkeypatch):
    monkeypatch.setattr("lazygguf.weights.text_encoder.LARGE_BYTES", 1024)
    model = as_ollama(name) if projector_of(name) else Model.fixture(name)
    # In this order, as llama-quantize and Ollama write them, a fused weight's parts lie apart.
    model.tensors = dict(sorted(model.tensors.items()))
    (weights,) = read_state_dicts([str(model.quantized(qtype).write(tmp_path / "m.gguf"))])
    matrices = {
        key: weight
        for key, weight in weights.items()
        if weight.ndim in (2, 3) and weight.shape[-1] % 32 == 0 and weight.numel() > 512
    }
    assert matrices and all(map(is_quantized, matrices.values()))
    assert [key for key, weight in matrices.items() if not is_mapped(packed_bytes(weight))] == []


def test_gemma3s_table_is_padded_without_a_copy(tmp_path):
    model = Model.fixture("gemma3")
    model.tensors["token_embd.weight"] = np.ones((262_144, 32), np.float16)
    (weights,) = read_state_dicts([str(model.write(tmp_path / "m.gguf"))])
    table = weights["model.embed_tokens.weight"]
    assert table.shape == (262_208, 32) and is_mapped(packed_bytes(table))
    found = torch.nn.functional.embedding(torch.tensor([262_143, 262_144]), table)
    assert found.sum(1).tolist() == [32, 0]
    logits = torch.nn.functional.linear(torch.ones(1, 32), table)
    assert logits[0, 262_143:262_145].tolist() == [32, 0] and logits.shape == (1, 262_208)


@marks.matrix
def test_ace_step_1_5_whose_models_have_logits_and_no_generate(encoders, monkeypatch):
    for config, width in (("Qwen3_06B_ACE15_Config", 1024), ("Qwen3_2B_ACE15_lm_Config", 2048)):
        override(monkeypatch, comfy_encoder(f"llama.{config}"), LM | dict(hidden_size=width))
        wide(width)(Model.fixture("qwen3")).quantized().write(encoders / f"{width}.gguf")
    sample = comfy_encoder("ace15.sample_manual_loop_no_classes")
    small = functools.partial(sample, audio_start_id=64, audio_end_id=VOCABULARY, eos_token_id=3)
    monkeypatch.setattr("comfy.text_encoders.ace15.sample_manual_loop_no_classes", small)
    names = "1024.gguf", "2048.gguf"
    (ours,) = DualCLIPLoaderGGUF().load_clip(*names, "ace")
    stock = stock_clip([densified(gguf_clip_loader(encoders / name)) for name in names], "ace")
    tokens = fitted(stock.tokenize("jazz", duration=2, cfg_scale=1.0))
    tokens["lyrics"] = fitted(tokens["lyrics"])
    found, expected = (clip.encode_from_tokens(tokens, return_dict=True) for clip in (ours, stock))
    assert len(found["audio_codes"][0]) == 10
    assert_same_conditioning(found, expected)
