"""ComfyUI's dynamic patcher and weight streaming. Plain memory stands in for its GPU allocator."""

import types

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import pytest
import torch

from lazygguf.dequant import is_quantized
from lazygguf.nodes import UnetLoaderGGUF
from support.diffusion import forward, lora_for, run, stock_model, weights_of
from support.files import Model, error

pytestmark = pytest.mark.skipif(
    not hasattr(comfy.model_patcher, "ModelPatcherDynamic"), reason="needs dynamic VRAM"
)

# Unequal to the weights' device, so that the host streams them to it.
DEVICE = torch.device("cpu", 0)


@pytest.fixture(params=["resident", "evicted"])
def streamed(request, unets, monkeypatch):
    import comfy.pinned_memory
    import comfy_aimdo

    model, buffers = Model.of(weights_of("wan"), "wan").quantized(), []
    model.write(unets / "m.gguf")
    lora = lora_for(weights_of("wan"), 1)
    stock = stock_model(model.dense())
    expected = {
        s: run(comfy.sd.load_lora_for_models(stock, None, lora, s, 0)[0], "wan")
        for s in (0, 1, -0.5)
    }
    comfy.model_management.unload_all_models()

    def alloc(size):
        buffers.append(torch.empty(size, dtype=torch.uint8))
        return buffers[-1]

    space = types.SimpleNamespace(
        alloc=alloc, prioritize=lambda: None, loaded_size=lambda: 0, free_memory=lambda size: 0
    )
    cast = comfy.ops.cast_bias_weight
    for owner, name, value in (
        (comfy_aimdo.model_vbar, "ModelVBAR", lambda *_: space),
        (
            comfy_aimdo.model_vbar,
            "vbar_fault",
            lambda _: 1 if request.param == "resident" else None,
        ),
        (comfy_aimdo.model_vbar, "vbar_signature_compare", lambda a, b: a is not None and a == b),
        (comfy_aimdo.model_vbar, "vbar_unpin", lambda _: None),
        (comfy_aimdo.torch, "aimdo_to_tensor", lambda buffer, device: buffer),
        (comfy_aimdo.host_buffer, "HostBuffer", lambda *_: types.SimpleNamespace(size=0)),
        (comfy.pinned_memory, "pin_memory", lambda *_, **__: None),
        (comfy.model_management, "is_device_cpu", lambda device: device == torch.device("cpu")),
        (comfy.model_management, "get_torch_device", lambda: DEVICE),
        (comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcherDynamic),
        (
            comfy.ops,
            "cast_bias_weight",
            lambda *args, **kwargs: cast(*args, **kwargs | {"device": DEVICE}),
        ),
    ):
        monkeypatch.setattr(owner, name, value)
    return UnetLoaderGGUF().load_unet("m.gguf")[0], lora, expected, buffers


def test_streams_packed_bytes_with_and_without_a_lora(streamed, monkeypatch):
    base, lora, expected, buffers = streamed
    assert base.is_dynamic() and not is_quantized(base.model.diffusion_model.head.modulation)
    results = []
    for strength in (0, 1, -0.5, 0):
        patcher = (
            comfy.sd.load_lora_for_models(base, None, lora, strength, 0)[0] if strength else base
        )
        patcher.partially_load(DEVICE)
        for _ in range(2):  # The second run finds the weights resident, if they stay.
            results.append(forward(patcher, "wan"))
            assert error(results[-1], expected[strength]) < 1e-5
    assert torch.equal(results[0], results[-1])
    assert 0.5 < sum(map(len, buffers)) / base.model_size() < 1.05


def test_the_switch_back_to_the_legacy_patcher_keeps_the_lora(streamed):
    base, lora, expected, _ = streamed
    legacy = comfy.sd.load_lora_for_models(base, None, lora, 1, 0)[0].clone(disable_dynamic=True)
    legacy.load(torch.device("cpu"), full_load=True)
    assert not legacy.is_dynamic() and is_quantized(
        legacy.model.diffusion_model.blocks[0].ffn[0].weight
    )
    assert error(forward(legacy, "wan"), expected[1]) < 1e-5
