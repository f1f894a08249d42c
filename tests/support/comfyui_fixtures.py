"""Fixtures for the tests that run in ComfyUI, on the CPU or on the simulated device."""

import functools
import gc
from pathlib import Path

import comfy.model_management
import folder_paths
import pytest
import torch
from transformers import PreTrainedTokenizerBase

from lazygguf.comfyui import host

from . import marks
from .diffusion import MODELS, accept_small_models
from .places import COMFYUI
from .twins import Subject

_from_pretrained = PreTrainedTokenizerBase.from_pretrained.__func__


@functools.cache
def _shipped_tokenizer(cls, path, **options):
    return _from_pretrained(cls, path, **options)


def _tokenizer_read_once(cls, path, **options):
    """Each CLIP reads ComfyUI's tokenizers again, which takes longer than most tests.

    ComfyUI never changes one, so the CLIPs of all tests can share it.
    """
    is_shipped = Path(path).is_relative_to(COMFYUI)
    return (_shipped_tokenizer if is_shipped else _from_pretrained)(cls, path, **options)


@pytest.fixture(autouse=True)
def as_in_a_workflow(monkeypatch):
    for feature in host.FEATURES:  # Before a test replaces anything, and apart from other tests.
        monkeypatch.setattr(feature, "_fault", feature.fault() if feature.is_expected else None)
        monkeypatch.setattr(feature, "_was_said", False)
    accept_small_models(monkeypatch)
    monkeypatch.setattr(
        PreTrainedTokenizerBase, "from_pretrained", classmethod(_tokenizer_read_once)
    )
    with torch.inference_mode():
        yield
        comfy.model_management.unload_all_models()
    gc.collect(1)


def _folder(key, gguf_key, tmp_path, monkeypatch):
    path = Path(tmp_path, key)
    path.mkdir()
    known = folder_paths.folder_names_and_paths
    monkeypatch.setitem(known, key, ([str(path)], known[key][1]))
    monkeypatch.setitem(known, gguf_key, ([], set()))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return path


@pytest.fixture
def encoders(tmp_path, monkeypatch):
    """An empty models/text_encoders."""
    return _folder("text_encoders", "clip_gguf", tmp_path, monkeypatch)


@pytest.fixture
def unets(tmp_path, monkeypatch):
    """An empty models/diffusion_models."""
    return _folder("diffusion_models", "unet_gguf", tmp_path, monkeypatch)


@pytest.fixture
def vaes(tmp_path, monkeypatch):
    """An empty models/vae."""
    return _folder("vae", "vae_gguf", tmp_path, monkeypatch)


@pytest.fixture
def controlnets(tmp_path, monkeypatch):
    """An empty models/controlnet."""
    return _folder("controlnet", "controlnet_gguf", tmp_path, monkeypatch)


@pytest.fixture
def loras(tmp_path, monkeypatch):
    """An empty models/loras."""
    return _folder("loras", "lora_gguf", tmp_path, monkeypatch)


@pytest.fixture(params=marks.everyday([*MODELS, "t5"], ["flux", "t5"]))
def subject(request, unets, encoders, monkeypatch):
    if request.param == "t5":
        return Subject.of_t5(encoders, monkeypatch)
    return Subject.of_model(request.param, unets)


@pytest.fixture
def flux(unets):
    return Subject.of_model("flux", unets)
