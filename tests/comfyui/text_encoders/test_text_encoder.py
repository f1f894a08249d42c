"""Each family through the node, against stock ComfyUI holding the same weights dense."""

import logging
from unittest.mock import Mock

import comfy.sd
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from lazygguf.dequant import is_quantized
from lazygguf.errors import GGUFError
from lazygguf.families import FAMILIES, detect
from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import CLIPLoaderGGUF, DualCLIPLoaderGGUF
from lazygguf.reports import report
from support import marks
from support.encoders import IMAGE, load, parts, through_the_model, with_image
from support.files import Model, assert_same, densified, error
from support.originals import FIXTURES, comfy_weights, original_model, projector_of, seeded
from support.shrunk import (
    CASES,
    GEMMA4,
    GEMMA4_TOWER,
    PROMPT,
    comfy_encoder,
    conditioning,
    fitted,
    generated,
    override,
    stock_clip,
    wide,
)
from support.versions import comfyui_lacks, comfyui_module

SEES = [
    "qwen2.5-vl",
    "qwen3-vl-4b",
    "qwen3-vl-8b",
    "qwen3-vl-32b",
    "qwen3.5",
    "gemma3-4b",
    "gemma3-12b",
    "gemma4-e2b",
    "gemma4-12b",
]
GENERATES = [
    "ministral",
    "qwen3-0.6b",
    "qwen3-vl-8b",
    "qwen3.5",
    "gemma2",
    "gemma3-4b",
    "gemma3-12b",
    "gemma4-e2b",
    "gemma4-12b",
]


# Each of these has a smaller case of the same family.
LARGER_SIZES = ["umt5-xxl", "t5-xxl-old", "mistral", "qwen3-vl-4b", "qwen3-vl-32b", "gemma3-12b"]
LARGER_SIZES += ["gemma4-12b"]


@pytest.fixture
def twins(encoders, monkeypatch):
    def make(name):
        case = CASES[name]
        weights = densified(gguf_clip_loader(case.install(encoders, monkeypatch)))
        assert comfy.sd.detect_te_model(weights).name == case.detected
        return load(case.type), stock_clip([weights], case.type)

    return make


def test_every_family_that_comfyui_has_is_a_case():
    detected = [case.detected for case in CASES.values()]
    assert [
        f.name
        for f in FAMILIES
        if f.te_model_prefixes and not any(d.startswith(f.te_model_prefixes) for d in detected)
    ] == []


@pytest.mark.parametrize("name", marks.everyday_but(CASES, LARGER_SIZES))
def test_encodes_as_stock_does(name, twins):
    ours, stock = twins(name)
    assert is_quantized(parts(ours).transformer.get_input_embeddings().weight)
    tokens = fitted(ours.tokenize(PROMPT, **CASES[name].tokenize))
    if name == "gpt-oss":  # Its wrapper drops the first 97 tokens.
        tokens = {"gpt_oss": [[(n, 1.0) for n in range(110)]]}
    if name.startswith(("gemma3", "gemma4")):
        found, expected = (through_the_model(clip, [2, 9, 20, 30, 100]) for clip in (ours, stock))
    else:
        found, expected = conditioning(ours, tokens), conditioning(stock, tokens)
    assert type(found) is torch.Tensor and error(found, expected) < 1e-4


@pytest.mark.parametrize(
    "name", ["t5-base", "umt5-base", "llama", "gemma2", "qwen3-vl-8b", "qwen3.5"]
)
def test_the_converters_own_file_against_the_original_weights(name, encoders, monkeypatch):
    case = CASES[name]
    case.shrink_comfyui(monkeypatch)
    (encoders / "model.gguf").write_bytes((FIXTURES / f"{case.fixture}.gguf").read_bytes())
    weights = comfy_weights(case.fixture)
    if tower := projector_of(case.fixture):
        (encoders / "eyes.gguf").write_bytes(tower.read_bytes())
    if spiece := {"umt5": "unigram", "gemma2": "gemma"}.get(case.fixture):
        weights["spiece_model"] = torch.tensor(
            list((FIXTURES / f"vocabularies/{spiece}.model").read_bytes()), dtype=torch.uint8
        )
    ours, stock = load(case.type), stock_clip([weights], case.type)
    tokens = [fitted(clip.tokenize(PROMPT, **case.tokenize)) for clip in (ours, stock)]
    assert error(conditioning(ours, tokens[0]), conditioning(stock, tokens[1])) < 1e-5


@pytest.mark.parametrize("name", marks.everyday_but(SEES, LARGER_SIZES))
def test_sees_as_stock_does(name, twins):
    ours, stock = twins(name)
    image = (
        torch.nn.functional.interpolate(IMAGE.movedim(-1, 1), size=96).movedim(1, -1)
        if "gemma4" in name
        else IMAGE
    )
    found = through_the_model(ours, with_image(image))
    assert found.shape[1] > 5 and error(found, through_the_model(stock, with_image(image))) < 1e-4
    assert error(found, through_the_model(ours, with_image(1 - image))) > 1e-2


def test_qwen_image_edit_conditioning(twins):
    ours, stock = twins("qwen2.5-vl")
    tokens = fitted(ours.tokenize(PROMPT, images=[IMAGE]))
    assert error(conditioning(ours, tokens), conditioning(stock, tokens)) < 1e-4


@pytest.mark.parametrize(("name", "features"), [("gemma4-e2b", 128), ("gemma4-12b", 640)])
def test_hears_as_stock_does(name, features, twins):
    sound = torch.randn(1, 48, features, generator=torch.Generator().manual_seed(0))
    found, expected = (
        through_the_model(clip, [2, {"type": "audio", "data": sound}, 9]) for clip in twins(name)
    )
    assert found.shape[1] > 3 and error(found, expected) < 1e-4


@pytest.mark.parametrize("name", marks.everyday(SEES, ["gemma3-4b", "qwen2.5-vl"]))
def test_without_a_projector_text_works_and_an_image_says_what_to_download(
    name, encoders, monkeypatch
):
    CASES[name].install(encoders, monkeypatch)
    seeing, blind = load(CASES[name].type), load(CASES[name].type, mmproj="none")
    assert type(parts(blind).transformer).__name__.removesuffix("_Vision") == type(
        parts(seeing).transformer
    ).__name__.removesuffix("_Vision")
    assert torch.equal(through_the_model(blind, [2, 9, 20]), through_the_model(seeing, [2, 9, 20]))
    assert blind.patcher.model_size() < seeing.patcher.model_size()
    with pytest.raises(GGUFError, match=r"model\.gguf: an image needs.*Download the mmproj"):
        through_the_model(blind, with_image())


def test_a_projector_in_the_folder_does_not_stop_gemma3_from_encoding(encoders, monkeypatch):
    CASES["gemma3-4b"].install(encoders, monkeypatch)
    assert torch.equal(conditioning(load("lumina2")), conditioning(load("lumina2", mmproj="none")))


def test_a_projector_chosen_or_as_a_second_file_joins_its_encoder(encoders, monkeypatch):
    CASES["qwen2.5-vl"].install(encoders, monkeypatch)
    expected = through_the_model(load("qwen_image"), with_image())
    (encoders / "eyes").mkdir()
    (encoders / "mmproj.gguf").rename(encoders / "eyes/a.gguf")
    (dual,) = DualCLIPLoaderGGUF().load_clip("eyes/a.gguf", "model.gguf", "sdxl")
    for clip in (load("qwen_image", mmproj="eyes/a.gguf"), dual):
        assert torch.equal(through_the_model(clip, with_image()), expected)


def test_the_node_the_loader_and_inspect_choose_the_same_projector(encoders, monkeypatch, caplog):
    """Qwen2-VL and Qwen2.5-VL share an architecture, and ComfyUI has only the second's tower."""
    path = CASES["qwen2.5-vl"].install(encoders, monkeypatch)
    seeing = through_the_model(load("qwen_image"), with_image())
    untitled = Model.fixture("mmproj/qwen2-vl")
    del untitled.metadata["general.name"]
    untitled.write(encoders / "model-mmproj.gguf")

    def chosen():
        caplog.clear()
        with caplog.at_level(logging.INFO):
            clip, name = load("qwen_image"), report.inspect(path).projector
        assert f"Qwen2-VL with {name}" in caplog.text
        assert_same(gguf_clip_loader(path), gguf_clip_loader(path, encoders / name))
        return clip, name

    clip, name = chosen()
    assert name == "mmproj.gguf" and torch.equal(through_the_model(clip, with_image()), seeing)
    (encoders / "mmproj.gguf").unlink()
    clip, name = chosen()
    assert name == "model-mmproj.gguf"
    assert torch.equal(conditioning(clip), conditioning(load("qwen_image", mmproj="none")))
    with pytest.raises(GGUFError, match="needs a Qwen2-VL vision tower, which ComfyUI lacks"):
        through_the_model(clip, with_image())


@pytest.mark.parametrize("mmproj", ["auto", "mmproj.gguf"])
def test_each_file_is_identified_once(mmproj, encoders, monkeypatch):
    CASES["qwen2.5-vl"].install(encoders, monkeypatch)
    # ComfyUI asks this first. It looks into the files only when one of them has changed.
    CLIPLoaderGGUF.IS_CHANGED(clip_name="model.gguf", mmproj=mmproj)
    spy = Mock(wraps=detect.families_of_file)
    monkeypatch.setattr(detect, "families_of_file", spy)
    load("qwen_image", mmproj=mmproj)
    identified = sorted(call.args[0].path for call in spy.call_args_list)
    assert identified == [str(encoders / "mmproj.gguf"), str(encoders / "model.gguf")]


@pytest.mark.parametrize("name", marks.everyday(GENERATES, ["qwen3-0.6b", "gemma3-4b", "qwen3.5"]))
def test_greedy_generation_gives_the_dense_twins_tokens(name, twins, monkeypatch):
    ours, stock = twins(name)
    if not hasattr(stock, "generate"):
        comfyui_lacks("CLIP.generate")
    expected = generated(stock)
    # The head must stay packed.
    monkeypatch.setattr("lazygguf.dequant.GGMLLayout.dequantize", None)
    assert expected and generated(ours) == expected


@pytest.mark.parametrize("name", marks.everyday(GENERATES, ["qwen3-0.6b", "gemma3-4b"]))
def test_generating_in_bfloat16_as_on_a_gpu_keeps_the_head_packed(name, encoders, monkeypatch):
    comfy_encoder("llama.BaseGenerate")
    CASES[name].install(encoders, monkeypatch)
    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda *_, **__: True)
    clip = load(CASES[name].type)
    monkeypatch.setattr("lazygguf.dequant.GGMLLayout.dequantize", None)
    assert 1 <= len(generated(clip)) <= 6


def test_comfyuis_generation_node_with_an_image(encoders, monkeypatch):
    node = comfyui_module("comfy_extras.nodes_textgen").TextGenerate
    CASES["gemma3-4b"].install(encoders, monkeypatch)
    clip, seen = load("lumina2"), []
    tokenize, decode = clip.tokenize, clip.decode
    monkeypatch.setattr(clip, "decode", lambda ids: decode([n % 128 for n in ids]))
    monkeypatch.setattr(clip, "tokenize", lambda *args, **kwargs: fitted(tokenize(*args, **kwargs)))
    parts(clip).transformer.vision_model.register_forward_hook(lambda *_: seen.append(True))
    assert (
        isinstance(node.execute(clip, "a cat", 4, {"sampling_mode": "off"}, image=IMAGE)[0], str)
        and seen
    )


def test_a_separate_head_is_used_even_where_comfyui_declares_none(encoders, monkeypatch):
    comfy_encoder("llama.BaseGenerate")
    case = CASES["qwen2.5-vl"]
    case.shrink_comfyui(monkeypatch)
    override(monkeypatch, comfy_encoder("llama.Qwen25_7BVLI_Config"), {"hidden_size": 256})
    model = wide(256)(case.model()).quantized(Type.Q6_K)
    x = torch.randn(1, 1, 256, generator=torch.Generator().manual_seed(0))
    weights = densified(gguf_clip_loader(model.write(encoders / "model.gguf")))
    save_file(weights, encoders / "model.safetensors")
    Model.of(weights).write(encoders / "original.gguf")
    for name in ("model.gguf", "model.safetensors", "original.gguf"):
        logits = parts(load("qwen_image", name)).transformer.logits(x)
        assert error(logits, x @ model.dense()["output.weight"].T) < 1e-5


@pytest.mark.parametrize(
    ("name", "metadata", "is_tied"),
    [
        ("qwen2.5-vl", {}, False),
        ("qwen3-4b", {}, True),
        ("qwen3-4b", {"tie_word_embeddings": False}, False),
    ],
)
def test_the_embedding_stands_in_only_for_a_tied_head(
    name, metadata, is_tied, encoders, monkeypatch
):
    comfy_encoder("llama.BaseGenerate")
    CASES[name].shrink_comfyui(monkeypatch)
    model = CASES[name].model().without(r"^output\.").set(**metadata)
    model.write(encoders / "model.gguf")
    clip, embedding = load(CASES[name].type), model.dense()["token_embd.weight"]
    assert conditioning(clip).isfinite().all()
    if is_tied:
        x = embedding[None, :1]
        assert error(parts(clip).transformer.logits(x), x @ embedding.T) < 1e-5
    else:
        with pytest.raises(GGUFError, match="needs the output head"):
            generated(clip)


def test_qwen3_makes_logits_with_the_files_own_head(encoders, monkeypatch):
    comfy_encoder("llama.BaseGenerate")
    CASES["qwen3-0.6b"].shrink_comfyui(monkeypatch)
    model = CASES["qwen3-0.6b"].model()
    head, x = seeded("head", model.tensors["token_embd.weight"].shape), seeded("x", (1, 2, 1024))
    model.tensors["output.weight"] = head.numpy()
    model.write(encoders / "model.gguf")
    assert error(parts(load("stable_diffusion")).transformer.logits(x), x[:, 1:] @ head.T) < 1e-5


def test_gemma4_standardizes_an_image_as_transformers_does(encoders, monkeypatch, tmp_path, caplog):
    CASES["gemma4-e2b"].install(encoders, monkeypatch)
    tower, original = Model.fixture("mmproj/gemma4"), original_model("gemma4", tmp_path)
    theirs = original.model.vision_tower
    theirs.config.standardize = True
    for name in ("std_bias", "std_scale"):
        setattr(theirs, name, seeded(name, (16,)) * 30)
        tower.tensors[f"v.{name}"] = getattr(theirs, name).numpy()
    tower.write(encoders / "mmproj.gguf")
    image = torch.rand(1, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    patches = image.reshape(1, 3, 3, 16, 3, 16).permute(0, 2, 4, 3, 5, 1).reshape(1, 9, -1)
    positions = torch.tensor([[(x, y) for y in range(3) for x in range(3)]])
    found = parts(load("stable_diffusion")).transformer.vision_model(image)
    assert error(found[0], theirs(patches, positions).last_hidden_state) < 1e-4
    assert "std_" not in caplog.text
    tower.without("std_scale").write(encoders / "mmproj.gguf")
    with pytest.raises(GGUFError, match="no std_scale"):
        load("stable_diffusion", mmproj="mmproj.gguf")


def test_a_head_that_comfyui_needs_is_asked_for_only_to_generate(encoders, monkeypatch):
    CASES["qwen3-vl-8b"].shrink_comfyui(monkeypatch)
    CASES["qwen3-vl-8b"].model().without(r"^output\.").write(encoders / "model.gguf")
    clip = load("boogu")
    assert conditioning(clip).isfinite().all()
    with pytest.raises(GGUFError, match="needs the output head"):
        parts(clip).transformer.logits(torch.ones(1, 1, 32))


def test_gemma4_31b_against_transformers(encoders, monkeypatch, tmp_path):
    """ComfyUI 0.29 cannot load this model's original weights: it wants a V in every layer."""
    override(
        monkeypatch, comfy_encoder("gemma4.Gemma4_31B_Config"), GEMMA4 | {"num_hidden_layers": 60}
    )
    override(monkeypatch, comfy_encoder("gemma4.GEMMA4_VISION_31B_CONFIG"), GEMMA4_TOWER)
    model = Model.fixture("gemma4-12b")
    first = dict(model.tensors)
    model.with_blocks(60, lambda block: block % 2).set(
        attention__sliding_window_pattern=[True, False] * 30
    )
    model.tensors |= first
    model.write(encoders / "model.gguf")
    ids = torch.tensor([[2, 9, 20, 30, 100]])
    ours = parts(load("stable_diffusion")).transformer.model
    ours.layers = ours.layers[:2]
    original = original_model("gemma4-12b", tmp_path).model.language_model
    assert error(ours(ids)[0], original(ids).last_hidden_state) < 1e-5


def test_each_layers_output_is_a_plain_tensor_of_its_own(twins):
    ours, stock = twins("gemma3-12b")
    ids = torch.tensor([[2, 9, 20]])
    found, expected = (
        parts(clip).transformer(ids, intermediate_output="all")[1] for clip in (ours, stock)
    )
    assert type(found) is torch.Tensor and error(found, expected) < 1e-4
    assert not torch.equal(found[:, 1], found[:, 2])


def test_one_log_line_and_the_packed_size(encoders, monkeypatch, caplog):
    path = CASES["qwen3-4b"].install(encoders, monkeypatch)
    with caplog.at_level(logging.INFO, "lazygguf"):
        clip = load("lumina2", device="cpu")
    (line,) = [record.getMessage() for record in caplog.records if record.name == "lazygguf"]
    assert "model.gguf: Qwen3, Q8_0 F32, " in line and " MB, " in line and "kernel on cpu" in line
    clip.clip_layer(-1)  # A layer counts only once it is read.
    conditioning(clip)
    assert 0.98 < clip.patcher.model_size() / path.stat().st_size <= 1


def test_the_cpu_choice_sets_both_devices(encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    monkeypatch.setattr(comfy.model_management, "text_encoder_device", lambda: torch.device("meta"))
    patcher = load("stable_audio", device="cpu").patcher
    assert patcher.load_device == patcher.offload_device == torch.device("cpu")


def test_another_rope_base_than_comfyuis_is_pointed_out(encoders, monkeypatch, caplog):
    CASES["qwen3-4b"].shrink_comfyui(monkeypatch)
    CASES["qwen3-4b"].model().set(rope__freq_base=5e6).write(encoders / "model.gguf")
    load("lumina2")
    assert "has rope_theta 5000000.0, but ComfyUI runs it with 1000000.0" in caplog.text


def test_text_is_generated_with_the_files_rope_base(encoders, monkeypatch):
    comfy_encoder("llama.BaseGenerate")
    CASES["qwen3-4b"].shrink_comfyui(monkeypatch)
    path = CASES["qwen3-4b"].model().set(rope__freq_base=10.0).write(encoders / "model.gguf")
    ours, stock = load("lumina2"), stock_clip([densified(gguf_clip_loader(path))], "lumina2")
    as_comfyui_has_it = generated(stock)
    assert error(conditioning(ours), conditioning(stock)) < 1e-5
    parts(stock).transformer.model.config.rope_theta = 10.0
    assert generated(ours) == generated(stock) != as_comfyui_has_it
