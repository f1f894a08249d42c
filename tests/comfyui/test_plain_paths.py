"""Without a feature, its nodes take the plain path and say so once, or refuse."""

import pytest
from gguf import GGMLQuantizationType as Type

from lazygguf.comfyui import host
from lazygguf.errors import GGUFError
from lazygguf.nodes import CLIPCacheGGUF, InspectGGUF, SaveAsGGUF
from support.encoders import load
from support.logs import warnings_in
from support.shrunk import CASES, comfy_encoder, conditioning, generated
from support.skipping import encoder_use
from support.twins import Subject


@pytest.fixture
def without(monkeypatch):
    return lambda feature: monkeypatch.setattr(feature, "_fault", "a name is gone")


def test_int8_is_exact(without, unets, caplog):
    without(host.INT8)
    Subject.of_model("flux", unets, Type.Q4_0, "default", "default", False, "int8").check()
    (warning,) = warnings_in(caplog)
    assert "(a name is gone), so matmul is exact" in warning


def test_nothing_is_cached(without, encoders, monkeypatch, caplog):
    CASES["t5-base"].install(encoders, monkeypatch)
    clip = load("stable_audio")
    without(host.DISK_CACHE)
    caplog.clear()
    for _ in range(2):
        with encoder_use() as used:
            conditioning(CLIPCacheGGUF().cache(clip)[0])
        assert used
    (warning,) = warnings_in(caplog)
    assert "so nothing is cached" in warning


def test_inspect_says_less(without, flux):
    without(host.REPORTS)
    (report,) = InspectGGUF().inspect("m.gguf")
    assert "for its weights." in report and "to work in" not in report


def test_an_encoder_encodes_and_refuses_to_generate(without, encoders, monkeypatch):
    comfy_encoder("llama.BaseGenerate")
    CASES["gemma2"].install(encoders, monkeypatch)
    without(host.GENERATION)
    clip = load("lumina2")
    assert conditioning(clip).any()
    with pytest.raises(GGUFError, match="generating text would not work right"):
        generated(clip)


def test_saving_is_refused(without, flux):
    without(host.SAVING)
    with pytest.raises(GGUFError, match="Save as GGUF would not work right"):
        SaveAsGGUF().save("Q8_0", "gguf/m", flux.both[0])
