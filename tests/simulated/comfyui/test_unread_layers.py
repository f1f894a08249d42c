"""The weights of layers that no encode reads stay off the device until they are needed."""

import pytest

from lazygguf.comfyui.text_encoders.skipping import verdicts
from lazygguf.dequant import is_quantized
from lazygguf.quant import mapped
from lazygguf.quant.tensor import packed_bytes
from support import marks
from support.encoders import load, parts
from support.files import error
from support.shrunk import PROMPT, comfy_encoder, fitted, generated
from support.simulated.device import counting
from support.simulated.machine import in_modes
from support.skipping import (
    SKIPPING_CASES,
    assert_same_conditioning,
    with_last_layer,
    with_lora,
    with_stock_twin,
)


@pytest.fixture
def clips(start, encoders, monkeypatch):
    """Stock's results on the CPU, and then ours on the device. The last of 3 layers is unread."""

    def make(results):
        _, stock = with_stock_twin("qwen3-4b", encoders, monkeypatch)
        expected, machine = results(stock), start()
        machine.stream_tiny_layers()
        ours = load(SKIPPING_CASES["qwen3-4b"].type)
        machine.fit(ours.patcher)
        return ours, expected, machine

    return make


def encoded(clip):
    return clip.encode_from_tokens(fitted(clip.tokenize(PROMPT)), return_dict=True)


def packed_size(module):
    return sum(weight.nbytes for weight in module.parameters() if is_quantized(weight))


# With highvram, ComfyUI moves the whole model as it builds it.
@in_modes("full", "partial", "novram", "dynamic", "dynamic-evicted")
@pytest.mark.parametrize(
    "change",
    [pytest.param(lambda clip: clip, marks=marks.matrix), with_lora],
    ids=["plain", "lora"],
)
def test_an_unread_layer_is_neither_sent_nor_pinned(change, clips):
    ours, expected, machine = clips(lambda stock: encoded(change(stock)))
    model, counts, ours = parts(ours).transformer.model, counting(), change(ours)
    assert_same_conditioning(encoded(ours), expected)
    unread = packed_size(model.layers[2])
    assert counts.uploaded < packed_size(model) - unread / 2
    for weight in filter(is_quantized, model.layers[2].parameters()):
        assert weight.device.type == "cpu" and mapped.is_mapped(packed_bytes(weight))
    if machine.mode == "full":
        assert ours.patcher.loaded_size() == ours.patcher.model_size()
        assert abs(machine.held - ours.patcher.loaded_size()) < unread / 2


@pytest.mark.parametrize("name", ["t5-base", "qwen3-4b"])
def test_skipping_passes_its_proof_on_the_device(name, start, encoders, monkeypatch):
    _, stock = with_stock_twin(name, encoders, monkeypatch)
    expected, proved = encoded(stock), {}
    monkeypatch.setattr(verdicts, "TESTED_SOURCE", "")
    monkeypatch.setattr(verdicts, "known", lambda: proved)
    machine = start()
    machine.stream_tiny_layers()
    ours = load(SKIPPING_CASES[name].type)
    machine.fit(ours.patcher)
    assert_same_conditioning(encoded(ours), expected)
    ((key, verdict),) = proved.items()
    assert verdict and key.endswith(f"on {ours.patcher.load_device.type}")


def last_layer(clip):
    return encoded(with_last_layer(clip, -1))


@pytest.mark.parametrize("use", [last_layer, generated])
def test_it_is_loaded_once_it_is_needed(use, clips):
    if use is generated:
        comfy_encoder("llama.BaseGenerate")
    ours, expected, machine = clips(lambda stock: use(with_lora(stock)))
    ours = with_lora(ours)
    encoded(ours)
    for _ in range(2):
        counts, found = counting(), use(ours)
        if use is generated:
            assert found == expected
        else:
            assert_same_conditioning(found, expected)
    if machine.keeps_weights:
        assert counts.uploaded < packed_size(parts(ours).transformer.model.layers[2]) / 2


@in_modes("full")
def test_it_still_runs_for_a_pack_that_calls_the_model_itself(clips):
    def states(clip):
        clip = with_lora(clip)
        encoded(clip)
        wrapper = parts(clip)
        embeds = wrapper.process_tokens([[2, 9, 20]], clip.patcher.load_device)[0]
        return wrapper.transformer(None, None, embeds=embeds)[0].cpu()

    ours, expected, _ = clips(states)
    assert error(states(ours), expected) < 1e-5
