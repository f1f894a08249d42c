"""The main ComfyUI tests on a second device, in each memory mode. Stock weights are the control."""

import contextlib

import comfy.model_management
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUF
from support.diffusion import MODELS, step, stock_model, weights_of, with_lora
from support.files import Model, densified, error
from support.shrunk import CASES, PROMPT, comfy_encoder, conditioning, fitted, generated, stock_clip
from support.simulated.device import DEVICE, counting


@pytest.mark.parametrize("name", MODELS)
def test_diffusion_with_and_without_a_lora(name, start, unets, warm_gpu):
    model = Model.of(weights_of(name), name).quantized()
    model.write(unets / "m.gguf")
    on_cpu = stock_model(model.dense())
    expected = {s: step(with_lora(on_cpu, name, s), name) for s in (0, 1, -0.5)}
    machine = start()

    stock = machine.fit(stock_model(model.dense()))
    assert stock.load_device == DEVICE and error(step(stock, name), expected[0]) < 1e-5
    comfy.model_management.unload_all_models()

    ours, results = machine.fit(UnetLoaderGGUF().load_unet("m.gguf")[0]), []
    assert getattr(ours, "is_dynamic", bool)() == machine.is_dynamic
    for strength in (0, 1, -0.5, 0):
        patcher = with_lora(ours, name, strength) if strength else ours
        for _ in range(2):  # The second step finds the weights resident, if they stay.
            results.append(step(patcher, name))
            assert error(results[-1], expected[strength]) < 1e-5
    assert torch.equal(results[0], results[-1])
    assert {launch.kernel for launch in warm_gpu.launches} == {"dequantize", "matmul"}


@contextlib.contextmanager
def control(machine, name, clip):
    machine.fit(clip.patcher)
    try:
        yield clip
    except RuntimeError as failure:
        # The legacy patcher leaves the bare parameters of these two behind when it loads a part.
        known = name in ("qwen3.5", "gpt-oss") and machine.mode in ("partial", "novram")
        if known and "same device" in str(failure):
            pytest.skip(f"ComfyUI cannot load a part of {name} with its own weights either")
        raise
    comfy.model_management.unload_all_models()


ENCODERS = ["t5-base", "umt5-base", "llama", "qwen2.5-vl", "qwen3-4b", "qwen3.5", "gemma2"]


@pytest.mark.parametrize("name", [*ENCODERS, "gpt-oss"])
def test_encoders(name, start, encoders, monkeypatch):
    case = CASES[name]
    weights = densified(gguf_clip_loader(case.install(encoders, monkeypatch)))
    on_cpu = stock_clip([weights], case.type)
    tokens = fitted(on_cpu.tokenize(PROMPT, **case.tokenize))
    if name == "gpt-oss":  # Its wrapper drops the first 97 tokens.
        tokens = {"gpt_oss": [[(n, 1.0) for n in range(110)]]}
    expected = conditioning(on_cpu, tokens)
    machine = start()
    machine.stream_tiny_layers()
    with control(machine, name, stock_clip([weights], case.type)) as stock:
        assert error(conditioning(stock, tokens).cpu(), expected) < 1e-4
    ours = CLIPLoaderGGUF().load_clip("model.gguf", case.type)[0]
    assert machine.fit(ours.patcher).load_device == DEVICE
    for _ in range(2):
        assert error(conditioning(ours, tokens).cpu(), expected) < 1e-4


@pytest.mark.parametrize("name", ["qwen3-0.6b", "qwen3.5", "gemma3-4b", "gemma4-e2b"])
def test_greedy_generation(name, start, encoders, monkeypatch):
    comfy_encoder("llama.BaseGenerate")
    case = CASES[name]
    weights = densified(gguf_clip_loader(case.install(encoders, monkeypatch)))
    expected = generated(stock_clip([weights], case.type))
    machine = start()
    machine.stream_tiny_layers()
    with control(machine, name, stock_clip([weights], case.type)) as stock:
        assert generated(stock) == expected
    ours = CLIPLoaderGGUF().load_clip("model.gguf", case.type)[0]
    machine.fit(ours.patcher)
    assert generated(ours) == expected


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
