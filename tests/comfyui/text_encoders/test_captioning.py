"""Qwen2.5-VL in ComfyUI's TextGenerate node."""

import importlib

import pytest
import torch

from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from support.encoders import IMAGE, greedy_without_a_cache, load, parts
from support.files import densified
from support.shrunk import CASES, comfy_encoder, fitted

CHAT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}What is this?<|im_end|>\n<|im_start|>assistant\n"
)
PLACE = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture
def path(encoders, monkeypatch):
    comfy_encoder("qwen_vl.qwen2vl_mrope_position_ids")
    return CASES["qwen2.5-vl"].install(encoders, monkeypatch)


def text_generate(clip, image):
    """The ids that the node generates. Its tokens are folded into the fixture's vocabulary."""
    node = importlib.import_module("comfy_extras.nodes_textgen").TextGenerate
    clip, tokenize = clip.clone(), clip.tokenize
    clip.tokenize = lambda *args, **options: fitted(tokenize(*args, **options))
    clip.decode = lambda ids: ids
    return node.execute(clip, "What is this?", 5, {"sampling_mode": "off"}, image=image).args[0]


@pytest.mark.parametrize("type_name", ["qwen_image", "longcat_image"])
def test_it_captions_an_image(type_name, path):
    weights, ours = densified(gguf_clip_loader(path)), load(type_name)
    cases = ([], [IMAGE], [1 - IMAGE, IMAGE])
    found = [text_generate(ours, torch.cat(images) if images else None) for images in cases]
    assert found == [
        greedy_without_a_cache(weights, CHAT.format(PLACE * len(images)), images)
        for images in cases
    ]
    assert found[0] != found[1]


def test_it_stops_at_the_end_of_its_turn(path, monkeypatch):
    clip = load("qwen_image")
    (end,) = clip.tokenizer.qwen25_7b.tokenizer.encode("<|im_end|>")
    model = parts(clip).transformer
    assert end in model.model.config.stop_tokens
    model.model.config.stop_tokens = (first := text_generate(clip, IMAGE)[:1])
    assert text_generate(clip, IMAGE) == first


def test_without_a_projector_the_image_is_not_dropped(path):
    with pytest.raises(GGUFError, match="an image needs this encoder's projector"):
        text_generate(load("qwen_image", mmproj="none"), IMAGE)


@pytest.mark.parametrize("medium", ["video", "audio"])
def test_nor_is_a_video_or_a_sound(medium, path):
    with pytest.raises(GGUFError, match=f"cannot give {medium}"):
        load("qwen_image").tokenize("What?", image=None, skip_template=False, **{medium: IMAGE})
