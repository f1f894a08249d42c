"""Where a weight's bytes lie while it is off the device, and how often they travel."""

import gc
import types
import weakref

import comfy.model_management
import comfy.sd
import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.dequant import is_quantized
from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUF
from lazygguf.quant.mapped import is_mapped
from lazygguf.quant.tensor import packed_bytes
from support.diffusion import forward, run, step, stock_model, weights_of, with_lora
from support.files import Model, error
from support.shrunk import CASES, comfy_encoder, conditioning, generated, override, wide
from support.simulated.device import DEVICE, STATE, counting
from support.simulated.machine import DYNAMIC_MODES, LEGACY_MODES, ModelMMAP, in_modes


@pytest.fixture
def flux(unets):
    model = Model.of(weights_of("flux"), "flux").quantized()
    model.write(unets / "m.gguf")
    return model


def load():
    return UnetLoaderGGUF().load_unet("m.gguf")[0]


def packed(model):
    return [packed_bytes(weight) for weight in model.parameters() if is_quantized(weight)]


def private_bytes(model):
    return sum(data.nbytes for data in packed(model) if data.is_cpu and not is_mapped(data))


@in_modes(*DYNAMIC_MODES)
def test_dynamic_vram_reads_the_file_and_not_the_map(flux, start):
    machine, patcher, counts = start(), load(), counting()
    step(patcher, "flux")
    size = patcher.model_size()
    assert counts.read_from_file > 0.99 * size and private_bytes(patcher.model) == 0
    assert counts.read_by_one_thread == 0
    # ComfyUI's own pinned copy is then the only one, and a fast disk needs none.
    copies = 0 if machine.mode == "dynamic-fast-disk" else 1
    assert sum(STATE.pinned.values()) / size == pytest.approx(copies, abs=0.02)


@in_modes("dynamic")
def test_a_slice_of_a_fused_weight_is_read_from_the_file_too(start, encoders, monkeypatch):
    case = CASES["qwen3-4b"]
    case.install(encoders, monkeypatch)
    expected, model = (
        conditioning(CLIPLoaderGGUF().load_clip("model.gguf", case.type)[0]),
        case.model(),
    )
    for block in range(3):
        parts = [model.tensors.pop(f"blk.{block}.attn_{part}.weight") for part in "qkv"]
        model.tensors[f"blk.{block}.attn_qkv.weight"] = np.concatenate(parts)
    model.quantized().write(encoders / "fused.gguf")
    start().stream_tiny_layers()
    clip, counts = CLIPLoaderGGUF().load_clip("fused.gguf", case.type)[0], counting()
    assert error(conditioning(clip), expected) < 1e-5
    layers = clip.cond_stage_model.qwen3_4b.transformer.model.layers
    # Z-Image does not read the last layer.
    assert counts.read_from_file == sum(data.nbytes for data in packed(layers[:-1]))


@in_modes("dynamic-evicted")
def test_a_file_replaced_under_its_name_is_not_read_in_its_place(flux, start, unets):
    expected = run(stock_model(flux.dense()), "flux")
    start()
    patcher = load()
    (unets / "new.gguf").write_bytes(bytes((unets / "m.gguf").stat().st_size))
    (unets / "new.gguf").replace(unets / "m.gguf")
    assert error(step(patcher, "flux"), expected) < 1e-5


@in_modes("dynamic-evicted")
def test_nor_is_one_that_was_replaced_during_the_load(flux, start, unets, monkeypatch):
    expected, load_model = (
        run(stock_model(flux.dense()), "flux"),
        comfy.sd.load_diffusion_model_state_dict,
    )

    def replacing_first(*args, **options):
        (unets / "new.gguf").write_bytes(bytes((unets / "m.gguf").stat().st_size))
        (unets / "new.gguf").replace(unets / "m.gguf")
        return load_model(*args, **options)

    start()
    monkeypatch.setattr(comfy.sd, "load_diffusion_model_state_dict", replacing_first)
    assert error(step(load(), "flux"), expected) < 1e-5


@in_modes("dynamic")
def test_aimdos_handle_is_closed_with_the_model(flux, start):
    start()
    before = set(ModelMMAP.handles)
    step(patcher := load(), "flux")
    gc.collect()
    assert len(ModelMMAP.handles - before) == 1
    comfy.model_management.unload_all_models()
    del patcher
    gc.collect()
    assert ModelMMAP.handles <= before


@in_modes("dynamic")
def test_the_switch_back_to_the_legacy_patcher_keeps_the_lora(flux, start):
    expected = run(with_lora(stock_model(flux.dense()), "flux"), "flux")
    start()
    legacy = with_lora(load(), "flux").clone(disable_dynamic=True)
    assert not legacy.is_dynamic() and packed(legacy.model)
    assert error(run(legacy, "flux"), expected) < 1e-5
    assert not any(is_mapped(w) for w in legacy.model.parameters() if not is_quantized(w))


@in_modes(*LEGACY_MODES)
@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
def test_only_what_is_pinned_has_memory_of_its_own(lora, flux, start):
    machine = start()
    patcher = machine.fit(load()).clone()
    if lora:
        patcher = with_lora(patcher, "flux")
    step(patcher, "flux")
    off_device = [data for data in packed(patcher.model) if data.is_cpu]
    assert bool(off_device) != machine.keeps_weights
    assert all(data.is_pinned() for data in off_device)
    patcher.detach()
    assert not STATE.pinned
    if machine.mode != "highvram":
        assert private_bytes(patcher.model) == sum(data.nbytes for data in off_device)


@in_modes("full")
def test_unloading_goes_back_to_the_map_and_downloads_nothing(flux, start):
    machine, patcher = start(), load()
    expected, counts = step(patcher, "flux"), counting()
    comfy.model_management.unload_all_models()
    assert counts.downloaded < 0.02 * patcher.model_size() and machine.held == 0
    assert all(map(is_mapped, packed(patcher.model)))
    assert torch.equal(step(patcher, "flux"), expected)


@in_modes("full")
def test_a_weight_changed_on_the_device_comes_back_changed(flux, start):
    start()
    block = load().model.diffusion_model.double_blocks[0]
    first, second = (attention.qkv.weight for attention in (block.img_attn, block.txt_attn))
    moved = first.to(DEVICE)
    moved.copy_(second.to(DEVICE))
    assert torch.equal(moved.to("cpu").dequantize(), second.dequantize())


@in_modes("novram")
@pytest.mark.parametrize("short_of", ["ram", "pinned memory"])
def test_without_room_to_pin_weights_stream_from_the_map(short_of, flux, start, monkeypatch):
    expected = run(stock_model(flux.dense()), "flux")
    start()
    if short_of == "ram":
        little = types.SimpleNamespace(available=1 << 30, total=8 << 30)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    else:
        monkeypatch.setattr(comfy.model_management, "MAX_PINNED_MEMORY", 1 << 10)
    patcher = load()
    assert error(step(patcher, "flux"), expected) < 1e-5 and private_bytes(patcher.model) == 0


@in_modes("novram")
def test_a_dropped_patcher_is_freed_and_unpinned_at_once(flux, start):
    start()
    patcher = load()
    patcher.partially_load(DEVICE, 1)
    forward(patcher, "flux")
    assert STATE.pinned
    gc.disable()
    try:
        alive = weakref.ref(patcher)
        del patcher
        assert alive() is None and not STATE.pinned
    finally:
        gc.enable()


def test_a_separate_head_is_uploaded_once_and_only_to_generate(start, encoders, monkeypatch):
    comfy_encoder("llama.BaseGenerate")
    case = CASES["qwen2.5-vl"]
    case.shrink_comfyui(monkeypatch)
    config = {"hidden_size": 256, "vocab_size": 60_000, "stop_tokens": []}
    override(monkeypatch, comfy_encoder("llama.Qwen25_7BVLI_Config"), config)
    rows = {r"^(output|token_embd)\.weight": lambda shape: (60_000, 256)}
    model = wide(256)(case.model()).resized(rows).quantized(Type.Q8_0)
    model.write(encoders / "model.gguf")
    head = model.tensors["output.weight"][0].nbytes  # Nine times the size of all the layers.
    expected = generated(CLIPLoaderGGUF().load_clip("model.gguf", case.type)[0])
    machine = start()
    clip = CLIPLoaderGGUF().load_clip("model.gguf", case.type)[0]
    machine.fit(clip.patcher)
    counts = counting()
    conditioning(clip)
    table = head if machine.mode in ("full", "highvram") else 0
    assert counts.uploaded - table < 0.2 * head
    counts = counting()
    conditioning(clip)
    layers_per_pass, held, counts = counts.uploaded, machine.held, counting()
    assert generated(clip) == expected and len(expected) == 6
    # Where dynamic VRAM has room for nothing, it streams the head like any other layer.
    uploads = 6 if machine.mode == "dynamic-evicted" else 1
    assert (counts.uploaded - 6 * layers_per_pass) / head == pytest.approx(uploads, abs=0.05)
    if not machine.is_dynamic:  # The legacy patcher does not know of the head, so it must not stay.
        assert machine.held - held < 0.2 * head
