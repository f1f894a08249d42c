"""The main ComfyUI tests on a second device, in each memory mode. Stock weights are the control."""

import functools
import itertools

import comfy.model_management
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUF
from support import marks
from support.diffusion import MODELS, step, stock_model, weights_of, with_lora
from support.files import Model, densified, error
from support.shrunk import CASES, PROMPT, comfy_encoder, conditioning, fitted, generated, stock_clip
from support.simulated.device import DEVICE, counting
from support.simulated.machine import MODES

# Stock ComfyUI's results on the CPU, each of which serves all modes.
_references = {}


def on_the_cpu(key, compute):
    if key not in _references:
        _references[key] = compute()
    return _references[key]


def in_all_modes(names, everyday_in_all, everyday_in_one=()):
    """Each name in each mode. Every day, some of the names take one mode each, in turn."""
    chosen = {(everyday_in_all, mode) for mode in MODES}
    chosen |= set(zip(everyday_in_one, itertools.cycle(["dynamic", "novram"]), strict=False))
    cases = [
        pytest.param(*case, marks=() if case in chosen else marks.matrix)
        for case in itertools.product(names, MODES)
    ]
    return pytest.mark.parametrize(("name", "mode"), cases)


@functools.cache
def quantized(name):
    return Model.of(weights_of(name), name).quantized()


def stock_step(name, strength):
    def compute():
        return step(with_lora(stock_model(quantized(name).dense()), name, strength), name)

    return on_the_cpu((name, strength), compute)


@pytest.mark.parametrize("name", marks.everyday(MODELS, ["flux"]))
def test_the_control_of_a_diffusion_model(name, start):
    expected = stock_step(name, 0)
    stock = start().fit(stock_model(quantized(name).dense()))
    assert stock.load_device == DEVICE and error(step(stock, name), expected) < 1e-5


@in_all_modes(MODELS, "flux")
def test_diffusion_with_and_without_a_lora(name, start, unets, warm_gpu):
    quantized(name).write(unets / "m.gguf")
    expected = {strength: stock_step(name, strength) for strength in (0, 1, -0.5)}
    machine = start()
    ours, results = machine.fit(UnetLoaderGGUF().load_unet("m.gguf")[0]), []
    assert getattr(ours, "is_dynamic", bool)() == machine.is_dynamic
    for strength in (0, 1, -0.5, 0):
        patcher = with_lora(ours, name, strength) if strength else ours
        for _ in range(2):  # The second step finds the weights resident, if they stay.
            results.append(step(patcher, name))
            assert error(results[-1], expected[strength]) < 1e-5
    assert torch.equal(results[0], results[-1])
    assert {launch.kernel for launch in warm_gpu.launches} == {"dequantize", "matmul"}


# The legacy patcher leaves the bare parameters of these behind when it loads a part.
PARTLY_BROKEN = ("qwen3.5", "gpt-oss")
CONTROLLED = ("gemma2", "qwen3-0.6b", *PARTLY_BROKEN)


def check_the_control(machine, name, weights, check):
    """Stock weights show that a mode itself works. A few encoders are enough for that."""
    if name not in CONTROLLED:
        return
    clip = stock_clip([weights], CASES[name].type)
    machine.fit(clip.patcher)
    try:
        check(clip)
    except RuntimeError as failure:
        known = name in PARTLY_BROKEN and machine.mode in ("partial", "novram")
        if known and "same device" in str(failure):
            pytest.skip(f"ComfyUI cannot load a part of {name} with its own weights either")
        raise
    comfy.model_management.unload_all_models()


ENCODERS = ["t5-base", "umt5-base", "llama", "qwen2.5-vl", "qwen3-4b", "qwen3.5", "gemma2"]


@in_all_modes([*ENCODERS, "gpt-oss"], "gemma2", ["gpt-oss", "t5-base", "qwen3.5"])
def test_encoders(name, start, encoders, monkeypatch):
    case = CASES[name]
    weights = densified(gguf_clip_loader(case.install(encoders, monkeypatch)))

    def encode_with_stock():
        clip = stock_clip([weights], case.type)
        tokens = fitted(clip.tokenize(PROMPT, **case.tokenize))
        if name == "gpt-oss":  # Its SDClipModel drops the first 97 tokens.
            tokens = {"gpt_oss": [[(n, 1.0) for n in range(110)]]}
        return tokens, conditioning(clip, tokens)

    def check(clip):
        assert error(conditioning(clip, tokens).cpu(), expected) < 1e-4

    tokens, expected = on_the_cpu((name, "encode"), encode_with_stock)
    machine = start()
    machine.stream_tiny_layers()
    check_the_control(machine, name, weights, check)
    ours = CLIPLoaderGGUF().load_clip("model.gguf", case.type)[0]
    assert machine.fit(ours.patcher).load_device == DEVICE
    for _ in range(2):
        check(ours)


@in_all_modes(
    ["qwen3-0.6b", "qwen3.5", "gemma3-4b", "gemma4-e2b"], None, ["qwen3-0.6b", "gemma3-4b"]
)
def test_greedy_generation(name, start, encoders, monkeypatch):
    comfy_encoder("llama.BaseGenerate")
    case = CASES[name]
    weights = densified(gguf_clip_loader(case.install(encoders, monkeypatch)))
    expected = on_the_cpu((name, "generate"), lambda: generated(stock_clip([weights], case.type)))

    def check(clip):
        assert generated(clip) == expected

    machine = start()
    machine.stream_tiny_layers()
    check_the_control(machine, name, weights, check)
    ours = CLIPLoaderGGUF().load_clip("model.gguf", case.type)[0]
    machine.fit(ours.patcher)
    check(ours)


@pytest.mark.parametrize("packed", [True, False], ids=["gguf", "stock"])
def test_what_a_step_moves_and_holds(packed, start, unets):
    """As shares of the model's size, which for the GGUF is its file's."""
    model = Model.of(weights_of("flux"), "flux").quantized(Type.Q8_0)
    path = model.write(unets / "m.gguf")
    machine, first = start(), counting()
    patcher = UnetLoaderGGUF().load_unet("m.gguf")[0] if packed else stock_model(model.dense())
    size = path.stat().st_size if packed else patcher.model_size()
    step(machine.fit(patcher), "flux")
    held, second = machine.held / size, counting()
    step(patcher, "flux")

    if packed or machine.mode != "highvram":  # Stock layers are built on the device there.
        assert 0.98 < first.uploaded / size < 1.1
    if machine.keeps_weights:
        assert second.uploaded / size < 0.01 and 0.98 < held < 1.02
    else:
        least, most = (0.5, 0.9) if machine.mode == "partial" else (0.98, 1.02)
        assert least < second.uploaded / size < most and held < 0.5
        assert second.uploaded_unpinned / size < 0.01
    assert second.downloaded / size < 0.01 and second.read_from_file == 0
    assert second.waits == 1  # For the result.
    # Beyond that, a step needs its activations and the largest layer dense.
    largest = max(weight.nbytes for weight in weights_of("flux").values())
    assert second.peak - machine.baseline < held * size + largest + (1 << 20)
