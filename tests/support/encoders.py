"""Loading an encoder through its node, and running it below ComfyUI's wrapper."""

import comfy.sd1_clip
import pytest
import torch
from safetensors.torch import save_file

from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.families import clip_types
from lazygguf.families.detect import identify
from lazygguf.families.names import embedding_length
from lazygguf.nodes import CLIPLoaderGGUF, DualCLIPLoaderGGUF

from .shrunk import CASES, fitted, small_clip, stock_clip
from .versions import COMFYUI_VERSION, TESTED

IMAGE = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))


def load(type_name, name="model.gguf", **options):
    try:
        return CLIPLoaderGGUF().load_clip(name, type_name, **options)[0]
    except GGUFError as refusal:
        if "transformers 5.15 or later" in str(refusal) and COMFYUI_VERSION < TESTED:
            pytest.skip("this ComfyUI reads no Mistral tokenizer with this transformers")
        raise


def load_for_flux(encoders, monkeypatch):
    """CLIP-L from safetensors, and T5-XXL from model.gguf."""
    CASES["t5-xxl"].install(encoders, monkeypatch)
    save_file(small_clip(monkeypatch, 3), encoders / "l.safetensors")
    (clip,) = DualCLIPLoaderGGUF().load_clip("l.safetensors", "model.gguf", "flux")
    return clip


def listing_its_size(case, path, monkeypatch):
    """As if a model used the shrunken encoder, under the case's type."""
    file = identify(read_gguf(path))
    types = () if case.type in ("stable_diffusion", "ltxv") else (case.type,)
    entry = clip_types.ClipTypeEntry("a model", "an encoder", embedding_length(file.file), types)
    monkeypatch.setitem(vars(file.family), "clip_types", (entry,))


def as_if_of_width(width, monkeypatch):
    """Find a shrunken encoder's uses by its real width."""
    monkeypatch.setattr(clip_types, "embedding_length", lambda _: width)


def parts(clip):
    """ComfyUI's wrapper around the one language model in a CLIP."""
    return next(m for m in clip.cond_stage_model.modules() if hasattr(m, "transformer"))


def through_the_model(clip, tokens):
    """Hidden states past the wrapper, which in ComfyUI 0.29 fails to encode for Gemma 3 and 4."""
    wrapper = parts(clip)
    embeds, _, _, info = comfy.sd1_clip.SDClipModel.process_tokens(wrapper, [tokens], "cpu")
    return wrapper.transformer(None, None, embeds=embeds, embeds_info=info)[0]


def with_image(image=IMAGE):
    return [2, 9, {"type": "image", "data": image, "original_type": "image"}, 20, 30]


def greedy_without_a_cache(weights, text, images):
    """Five ids from stock Qwen2.5-VL's forward pass, which places an image's tokens by itself."""
    stock = stock_clip([weights], "qwen_image")
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    tokens = fitted(stock.tokenize(text, images=images))
    ids, wrapper = [token[0] for token in tokens["qwen25_7b"][0]], parts(stock)
    for _ in range(5):
        embeds, _, _, info = wrapper.process_tokens([ids], "cpu")
        states = wrapper.transformer(None, None, embeds=embeds, embeds_info=info)[0]
        ids.append(int((head @ states[0, -1]).argmax()))
    return ids[-5:]
