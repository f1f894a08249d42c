"""Fixtures for the tests that run in ComfyUI, on the CPU or on the simulated device."""

import gc
from pathlib import Path

import comfy.model_management
import folder_paths
import pytest
import torch

from .diffusion import MODELS, accept_small_models
from .twins import Subject


@pytest.fixture(autouse=True)
def as_in_a_workflow(monkeypatch):
    accept_small_models(monkeypatch)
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


@pytest.fixture(params=[*MODELS, "t5"])
def subject(request, unets, encoders, monkeypatch):
    if request.param == "t5":
        return Subject.of_t5(encoders, monkeypatch)
    return Subject.of_model(request.param, unets)


@pytest.fixture
def flux(unets):
    return Subject.of_model("flux", unets)
