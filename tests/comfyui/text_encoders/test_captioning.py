"""Qwen2.5-VL in ComfyUI's TextGenerate node."""

import importlib

import pytest
import torch

from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from support.encoders import IMAGE, load, parts
from support.files import densified
from support.shrunk import CASES, comfy_encoder, fitted, stock_clip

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


def greedy_without_a_cache(stock, head, image):
    """Through the encoder's own forward pass, which places an image's tokens by itself."""
    images = [] if image is None else list(image.split(1))
    tokens = fitted(stock.tokenize(CHAT.format(PLACE * len(images)), images=images))
    ids, wrapper = [token[0] for token in tokens["qwen25_7b"][0]], parts(stock)
    for _ in range(5):
        embeds, _, _, info = wrapper.process_tokens([ids], "cpu")
        states = wrapper.transformer(None, None, embeds=embeds, embeds_info=info)[0]
        ids.append(int((head @ states[0, -1]).argmax()))
    return ids[-5:]


@pytest.mark.parametrize("type_name", ["qwen_image", "longcat_image"])
def test_it_captions_an_image(type_name, path):
    weights = densified(gguf_clip_loader(path))
    ours, stock = load(type_name), stock_clip([weights], "qwen_image")
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    images = (None, IMAGE, torch.cat([1 - IMAGE, IMAGE]))
    found = [text_generate(ours, image) for image in images]
    assert found == [greedy_without_a_cache(stock, head, image) for image in images]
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
