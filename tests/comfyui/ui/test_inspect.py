"""Inspect GGUF says what the loaders do."""

import re
import shutil
from dataclasses import replace

import comfy.supported_models
import folder_paths
import pytest
import torch

from lazygguf.comfyui.text_encoders.type_advice import offered_types
from lazygguf.errors import GGUFError
from lazygguf.families.encoders.gemma import GEMMA2
from lazygguf.families.node_names import QUADRUPLE_CLIP_LOADER
from lazygguf.families.required_files import REQUIRED_FILES
from lazygguf.nodes import CLIPLoaderGGUF, InspectGGUF, UnetLoaderGGUF
from lazygguf.storage.sizes import size_text
from support import marks
from support.architectures import ARCHITECTURES, as_ggml_writes
from support.diffusion import weights_of
from support.encoders import as_if_of_width, listing_its_size, load
from support.files import Model, sizes
from support.logs import warnings_in
from support.originals import FIXTURES
from support.shrunk import CASES, small_clip
from support.versions import comfyui_lacks


def rows_in(text):
    rows = re.findall(r"^(\w+): +(.*(?:\n {14}.*)*)", text, re.MULTILINE)
    return {label: " ".join(value.split()) for label, value in rows}


def inspected(name="model.gguf"):
    return rows_in(InspectGGUF().inspect(name)[0])


def refusal(loader, *arguments):
    with pytest.raises(GGUFError) as caught:
        loader(*arguments)
    return "no: " + " ".join(caught.value.explanation.split())


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.gguf")), ids=lambda path: path.stem)
def test_a_size_that_comfyui_lacks_gets_no_type_and_the_loaders_refusal(path, encoders):
    shutil.copy(path, encoders / "model.gguf")
    rows = inspected()
    assert rows["Loads"] == refusal(CLIPLoaderGGUF().load_clip, "model.gguf")
    assert "Type" not in rows and "Memory" not in rows and rows.get("Missing") != "nothing"
    assert not re.search(r"\btype\b", rows["Loads"].partition("Details")[0])


@pytest.mark.parametrize("name", marks.everyday(CASES, ["t5-base", "gemma2", "qwen3-vl-4b"]))
def test_each_type_that_it_recommends_loads(name, encoders, monkeypatch, caplog):
    case = replace(CASES[name], type="krea2") if name == "qwen3-vl-4b" else CASES[name]
    listing_its_size(case, case.install(encoders, monkeypatch), monkeypatch)
    size = load(case.type).patcher.model_size()
    caplog.clear()
    rows = inspected()
    assert rows["Loads"] == "yes" and warnings_in(caplog) == []
    assert f"about {size_text(size)} for its weights" in rows["Memory"]
    assert rows["Type"].split()[0] in (case.type, "any") and rows["Missing"] == "nothing"


def test_a_known_width_is_not_enough(encoders):
    """Mistral 7B and Llama 2 are as wide as Llama 3.1 8B."""
    model = Model.fixture("qwen3.5").set(embedding_length=4096).resized(sizes(4096))
    model.resized({"attn_qkv": lambda shape: (shape[0], 4096)}).write(encoders / "model.gguf")
    rows = inspected()
    assert rows["Loads"] == refusal(CLIPLoaderGGUF().load_clip, "model.gguf") and "Type" not in rows


def test_of_one_files_uses_only_those_that_work_are_given(encoders, monkeypatch):
    case = CASES["llama"]
    case.shrink_comfyui(monkeypatch)
    case.model().resized({r"token_embd|^output\.": lambda _: (128256, 32)}).write(
        encoders / "model.gguf"
    )
    as_if_of_width(4096, monkeypatch)
    assert inspected()["Type"] == "hidream for HiDream"


def test_a_type_that_this_comfyui_lacks_is_not_recommended(encoders, monkeypatch):
    CASES["gemma2"].install(encoders, monkeypatch)
    gemma = GEMMA2.clip_types[0]._replace(width=32)
    uses = gemma._replace(types=("lumina2",)), gemma._replace(models="Next", types=("next",))
    monkeypatch.setitem(vars(GEMMA2), "clip_types", uses)
    rows = inspected()
    assert "next" not in rows["Type"] and "To use it for Next, update ComfyUI" in rows["Note"]


def test_an_encoder_with_its_original_names(encoders, monkeypatch):
    Model.of(small_clip(monkeypatch, 3), "pig").quantized().write(encoders / "model.gguf")
    assert inspected()["Loads"] == "yes"
    projection = {"text_embedding_projection.aggregate_embed.weight": torch.ones(4, 32)}
    Model.of(projection).write(encoders / "second.gguf")
    assert inspected("second.gguf")["Loads"].startswith("not checked. It is only a second file")


GOES_WITH = {
    "sd1.5": ("CLIP-L", "stable_diffusion", "SD 1.5"),
    "sd3.5": ("T5-XXL", "sd3", "SD3"),
    "pixart": ("T5-XXL", "pixart", "SDXL"),
    "chroma": ("T5-XXL", "chroma", "Flux.1"),
    "qwen-image": ("Qwen2.5-VL 7B", "qwen_image", "Qwen-Image"),
    "z-image": ("Qwen3 4B", "lumina2", "Flux.1"),
    "krea2": ("Qwen3-VL 4B", "krea2", "Qwen-Image"),
    "hunyuan-video": ("llava-llama3", "hunyuan_video", "HunyuanVideo"),
    "wan-vace": ("UMT5-XXL", "wan", "Wan 2.1"),
    "ltx-2": ("Gemma 3 12B", "ltxv", "the video and audio"),
    # At these sizes, no known encoder fits.
    "flux.2": ("not known", "", "not known"),
    "lumina2": ("not known", "", "not known"),
}


@pytest.mark.parametrize("name", GOES_WITH)
def test_a_diffusion_model_and_what_goes_with_it(name, unets, monkeypatch):
    as_ggml_writes(ARCHITECTURES[name].weights(monkeypatch))[0].write(unets / "model.gguf")
    rows, (encoder, type_name, vae) = inspected(), GOES_WITH[name]
    assert (rows["Loads"], rows["Missing"], rows.get("Type", "")) == ("yes", "nothing", type_name)
    assert rows["Encoder"].startswith(encoder) and rows["VAE"].startswith(vae)
    size = UnetLoaderGGUF().load_unet("model.gguf")[0].model_size()
    assert f"about {size_text(size)} for its weights" in rows["Memory"]


@pytest.mark.parametrize(
    ("width", "encoder"), [(2560, "Qwen3 4B"), (4096, "Qwen3 8B"), (5120, "Mistral")]
)
def test_flux_2s_encoder_follows_from_its_width(width, encoder, unets, monkeypatch):
    weights = ARCHITECTURES["flux.2"].weights(monkeypatch)
    Model.of(weights).resized({"txt_in.weight": lambda s: (s[0], 3 * width)}).write(
        unets / "model.gguf"
    )
    assert inspected()["Encoder"].startswith(encoder)


def test_the_required_files_are_of_comfyuis_models_and_types():
    if not hasattr(comfy.supported_models, "MiniMaxH3"):
        comfyui_lacks("MiniMaxH3")
    names = [config.__name__ for config in comfy.supported_models.models]
    for each in REQUIRED_FILES:
        assert any(re.fullmatch(each.configs, name) for name in names), each
        if each.node != QUADRUPLE_CLIP_LOADER:
            assert not each.type or each.type in offered_types(each.node), each


@pytest.mark.parametrize("absent", [r"blocks\.1\.ffn\.0", "head.modulation"])
def test_a_diffusion_model_that_the_loader_refuses(absent, unets):
    Model.of(weights_of("wan")).without(absent).write(unets / "model.gguf")
    rows = inspected()
    assert rows["Loads"] == refusal(UnetLoaderGGUF().load_unet, "model.gguf")
    assert rows.get("Missing") != "nothing"


def test_a_whole_part_that_is_absent_and_a_tensor_that_is_left_over(unets):
    weights = weights_of("wan") | {"extra.weight": torch.ones(2)}
    Model.of(weights).without("text_embedding").write(unets / "model.gguf")
    rows = inspected()
    assert rows["Missing"] == "text_embedding" and "no place for extra.weight" in rows["Note"]


@pytest.mark.parametrize(
    ("tensor", "holds", "advice"),
    [
        ("vace_blocks.0.ffn.0.weight", "VACE module", "whole Wan VACE model"),
        ("model.diffusion_model.vace_blocks.0.ffn.0.weight", "VACE module", "GGUFLoaderKJ"),
    ],
)
def test_files_that_no_loader_takes(tensor, holds, advice, unets):
    Model.of({tensor: torch.ones(2, 2)}, "wan").write(unets / "model.gguf")
    rows = inspected()
    assert rows["Holds"] == holds and rows["Loads"].startswith("no") and advice in rows["Note"]
    assert advice in refusal(UnetLoaderGGUF().load_unet, "model.gguf")


def test_one_name_in_both_folders_each_of_them_wrong(encoders, unets):
    Model.of(weights_of("wan")).write(encoders / "m.gguf")
    shutil.copy(FIXTURES / "gemma2.gguf", unets / "m.gguf")
    heading, *reports = InspectGGUF().inspect("m.gguf")[0].split("\n\n")
    first, second = map(rows_in, reports)
    assert heading == "2 files have this name."
    assert first["File"] == "m.gguf, in models/text_encoders" and "Wan" in first["Holds"]
    assert "Move it to models/diffusion_models" in first["Folder"]
    assert "Gemma 2" in second["Holds"] and "Move it to models/text_encoders" in second["Folder"]


def test_a_file_that_both_folders_reach_is_in_the_right_one(encoders, unets):
    Model.of(weights_of("wan")).write(unets / "model.gguf")
    (encoders / "model.gguf").symlink_to(unets / "model.gguf")
    (text,) = InspectGGUF().inspect("model.gguf")
    assert text.count("File:") == 1 and rows_in(text)["Folder"] == "models/diffusion_models"


def test_its_menu_follows_the_wrong_folders(encoders, unets, tmp_path, monkeypatch):
    folder = tmp_path / "checkpoints"
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "checkpoints", ([str(folder)], set()))
    assert InspectGGUF.INPUT_TYPES()["required"]["gguf_name"][0] == []
    Model.of(weights_of("wan")).write(folder / "model.GGUF")
    (folder / "other.safetensors").touch()
    assert InspectGGUF.INPUT_TYPES()["required"]["gguf_name"][0] == ["model.GGUF"]
    assert inspected("model.GGUF")["File"] == "model.GGUF, in models/checkpoints"


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-5000], lambda data: data[:100], lambda data: b"", lambda data: b"<html>"],
    ids=["in the weights", "in the header", "empty", "a web page"],
)
def test_an_unreadable_file_does_not_load(damage, encoders):
    (encoders / "model.gguf").write_bytes(damage((FIXTURES / "gemma2.gguf").read_bytes()))
    assert inspected() == {
        "File": "model.gguf, in models/text_encoders",
        "Loads": refusal(CLIPLoaderGGUF().load_clip, "model.gguf"),
    }


def test_it_says_that_it_has_not_looked_for_damage(encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    rows = inspected()
    assert rows["Loads"] == "yes" and "has not read the weights for damage" in rows["Damage"]
