"""ComfyUI's save nodes write what they write for the dense twin."""

import pickle

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from support.files import error
from support.saving import assert_alike, saved_diffs, saved_weights
from support.twins import Subject
from support.versions import COMFYUI_VERSION, TESTED


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
def test_model_save_and_clip_save(lora, subject, tmp_path, monkeypatch, caplog):
    subject = subject.patched(subject.lora(1), 1.0) if lora else subject
    before = subject.run()
    assert_alike(*saved_weights(subject, tmp_path, monkeypatch), 1e-6 if lora else 0)
    assert torch.equal(subject.run(), before)
    if COMFYUI_VERSION >= TESTED:  # In 0.8.0 a patcher is not asked for the weights to save.
        assert caplog.text.count("use Save as GGUF") == 1


@pytest.mark.parametrize("qtype", [Type.F16, Type.BF16], ids=lambda qtype: qtype.name)
def test_a_file_with_no_quantized_weights_loses_nothing(qtype, unets, tmp_path, monkeypatch):
    flux = Subject.of_model("flux", unets, qtype)
    assert_alike(*saved_weights(flux, tmp_path, monkeypatch), 0)
    assert_alike(*saved_weights(flux.patched(flux.lora(1), 1.0), tmp_path, monkeypatch), 1e-6)


@pytest.mark.parametrize("lora_type", ["full_diff", "standard"])
def test_lora_save_extracts_a_lora_again(lora_type, flux, tmp_path, monkeypatch):
    ours, stock = saved_diffs(flux, lora_type, tmp_path, monkeypatch)
    if lora_type == "full_diff":
        assert_alike(ours, stock, 1e-3)  # The node writes float16.
    assert error(flux.patched(ours, 1.0).run(), flux.patched(stock, 1.0).run(1)) < 1e-3


def test_a_patched_weight_is_pickled_with_its_values(flux):
    patched = flux.patched(flux.lora(1), 1.0)
    patched.check()
    ours, stock = (patcher.model.diffusion_model.img_in.weight for patcher in patched.both)
    assert error(pickle.loads(pickle.dumps(ours)), stock) < 1e-6
