"""The GPU's int8 route, in each memory mode.

comfy-kitchen has no fast backend for the simulated device. So its own eager functions are
registered again under another name, and do the arithmetic.
"""

import json

import comfy.ops
import comfy.quant_ops
import comfy_kitchen
import pytest
import torch
from comfy_kitchen.backends import eager
from comfy_kitchen.tensor import TensorWiseINT8Layout
from gguf import GGMLQuantizationType as Type

from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUF
from lazygguf.quant import dispatch
from lazygguf.quant.int8 import kitchen
from lazygguf.quant.samples import random_rows
from support import diffusion, marks
from support.diffusion import forward, lora_for, step, weights_of
from support.files import error, random_t5_base
from support.logs import warnings_in
from support.originals import seeded
from support.products import recording
from support.shrunk import conditioning
from support.simulated.device import DEVICE, counting
from support.simulated.machine import in_modes
from support.twins import Subject, patched
from support.versions import comfyui_lacks

# The image has 256 tokens. The text has five, so its layers in the double block stay exact.
ROUNDED = [f"double_blocks.0.img_{name}" for name in ("attn.qkv", "attn.proj", "mlp.0", "mlp.2")]
ROUNDED += ["single_blocks.0.linear1", "single_blocks.0.linear2"]


@pytest.fixture
def fast_backend(monkeypatch):
    registry = comfy_kitchen.registry
    for name in ("_backends", "_capabilities", "_constraints"):
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))
    monkeypatch.setattr(registry, "_priority", ["fast", *registry._priority])
    registry.register(
        "fast", eager, {"int8_linear": registry.get_constraints("eager", "int8_linear")}
    )


@pytest.fixture
def flux(unets, monkeypatch):
    monkeypatch.setitem(diffusion.LATENTS, "flux", (1, 16, 32, 32))
    return Subject.of_model("flux", unets, Type.Q4_K)


@pytest.fixture(scope="module")
def lora():
    return lora_for(weights_of("flux"), 1)


def load(matmul="int8"):
    return UnetLoaderGGUF().load_unet("m.gguf", matmul=matmul)[0]


def comfyuis_own(weight, bias):
    """ComfyUI's layer for its own int8 files, on the CPU, holding this dense weight."""
    if "int8_tensorwise" not in comfy.quant_ops.QUANT_ALGOS:
        comfyui_lacks("int8_tensorwise")
    values, params = TensorWiseINT8Layout.quantize(weight, per_channel=True, convrot=True)
    settings = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256})
    operations = comfy.ops.mixed_precision_ops({}, weight.dtype)
    layer = operations.Linear(*reversed(weight.shape), device="cpu", dtype=weight.dtype)
    stored = {"weight": values, "weight_scale": params.scale, "bias": bias}
    stored["comfy_quant"] = torch.tensor(list(settings.encode()), dtype=torch.uint8)
    layer.load_state_dict(stored, strict=False)
    return layer


@pytest.mark.parametrize("strength", [0, 0.5], ids=["plain", "with a LoRA"])
def test_each_layer_equals_comfyuis_own_int8(
    strength, fast_backend, flux, lora, start, monkeypatch
):
    dense = {name: flux.both[1].model.diffusion_model.get_submodule(name) for name in ROUNDED}
    own = {name: comfyuis_own(layer.weight.data, layer.bias.data) for name, layer in dense.items()}
    machine, seen = start(), {}
    ours = machine.fit(patched(load(), lora, strength=strength))
    for name in ROUNDED:

        def keep(_, given, out, name=name):
            seen[name] = given[0].cpu(), out.cpu()

        ours.model.diffusion_model.get_submodule(name).register_forward_hook(keep)
    calls = recording(kitchen.KitchenProduct, monkeypatch)
    step(ours, "flux")
    assert len(calls) == len(seen) == len(ROUNDED)
    for name, (x, found) in seen.items():
        up, down = (lora[f"diffusion_model.{name}.lora_{side}.weight"] for side in ("up", "down"))
        assert error(found, own[name](x) + strength / 2 * x @ down.T @ up.T) < 1e-6


def test_it_uploads_and_keeps_no_more_than_exact(fast_backend, flux, lora, start):
    machine, measured, results = start(), {}, {}
    for matmul in ("exact", "int8"):
        comfy.model_management.unload_all_models()
        patcher = machine.fit(patched(load(matmul), lora))
        step(patcher, "flux")
        forward(patcher, "flux")  # The offload streams take turns, and each buffer has now grown.
        held, counts = machine.held, counting()
        results[matmul] = forward(patcher, "flux")
        assert machine.held == held
        measured[matmul] = (counts.uploaded, counts.downloaded, counts.waits, patcher.loaded_size())
    assert measured["int8"] == measured["exact"]
    assert 1e-4 < error(results["int8"], results["exact"]) < 0.03


def test_hooks_and_other_kinds_of_patch(fast_backend, flux, start, monkeypatch):
    """A layer with more than a plain LoRA is merged, and so exact."""
    diff = {f"diffusion_model.{ROUNDED[1]}.diff": seeded("diff", (256, 256))}
    expected = flux.patched(diff, 1.0).with_hooks(1, (1.0, -0.5))
    base = start().fit(load())
    calls = recording(kitchen.KitchenProduct, monkeypatch)
    found = Subject("flux", [patched(base, diff)]).with_hooks(0, (1.0, -0.5))
    assert 1e-5 < error(found, expected) < 0.03
    assert calls and (256, 256) not in {call[1:] for call in calls}


@in_modes("full", "dynamic-evicted")
def test_a_compiled_layer(fast_backend, flux, start):
    start()
    step(ours := load(), "flux")
    layer, x = ours.model.diffusion_model.single_blocks[0].linear1, seeded("x", (256, 256))
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x.to(DEVICE)).cpu(), layer(x.to(DEVICE)).cpu())


@marks.full_size
@in_modes("dynamic")
def test_an_encoder_rounds_only_a_long_prompt(fast_backend, encoders, start, monkeypatch):
    random_t5_base().quantized(Type.Q4_K).write(encoders / "t5.gguf")
    start()
    (clip,) = CLIPLoaderGGUF().load_clip("t5.gguf", "stable_audio", matmul="int8")
    calls = recording(kitchen.KitchenProduct, monkeypatch)
    for words, products in ((5, 0), (300, 12 * 6)):
        assert conditioning(clip, clip.tokenize("a " * words)).isfinite().all()
        assert len(calls) == products


@in_modes("full")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_tiles_share_one_rounding_of_the_tokens(dtype, fast_backend, start, monkeypatch):
    packed = torch.from_numpy(random_rows(Type.Q6_K, 400, 512))
    x, bias = seeded("x", (256, 512)).to(dtype), seeded("bias", (400,)).to(dtype)
    expected = comfyuis_own(dispatch.dequantize(packed, Type.Q6_K, dtype), bias)(x)
    start()
    operands = (x.to(DEVICE), packed.to(DEVICE), Type.Q6_K, bias.to(DEVICE), True)
    dispatch.linear(*operands)
    products, int8_linear = [], comfy_kitchen.int8_linear

    def counted(x, weight, *rest, **options):
        products.append(len(weight))
        return int8_linear(x, weight, *rest, **options)

    monkeypatch.setattr(comfy_kitchen, "int8_linear", counted)
    monkeypatch.setattr(kitchen, "DENSE_BYTES", 48 * 512 * dtype.itemsize)
    for int8_bytes, rows in ((400 * 512, [400]), (200 * 512, [208, 192])):
        monkeypatch.setattr(kitchen, "INT8_BYTES", int8_bytes)
        products.clear()
        assert error(dispatch.linear(*operands).cpu(), expected) < 1e-3 and products == rows


@in_modes("full")
@pytest.mark.parametrize(
    "shape", [(255, 256, 256), (256, 240, 256), (256, 264, 256), (256, 256, 288)], ids=str
)
def test_shapes_that_it_does_not_suit_are_exact(shape, fast_backend, start):
    start()
    (tokens, rows, width), qtype = shape, Type.Q8_0
    x, packed = seeded("x", (tokens, width)), torch.from_numpy(random_rows(qtype, rows, width))
    operands = (x.to(DEVICE), packed.to(DEVICE), qtype, None)
    assert torch.equal(dispatch.linear(*operands, True).cpu(), dispatch.linear(*operands).cpu())


def saturating(monkeypatch):
    """As a GEMM whose sums have too few bits for the largest bytes, but enough for usual ones."""
    accumulate = eager.quantization._int8_matmul_accumulate
    narrow = lambda a, b: accumulate(a, b).clamp(-(2**21), 2**21)  # noqa: E731
    monkeypatch.setattr(eager.quantization, "_int8_matmul_accumulate", narrow)


FAULTS = {
    "no fast int8 kernel there. It needs": lambda patch: patch.setattr(
        comfy_kitchen.registry, "_priority", ["eager"]
    ),
    "older than 0.2.11. Update": lambda patch: patch.delattr(comfy_kitchen, "int8_linear"),
    "gave wrong sums": saturating,
}


@in_modes("dynamic")
@pytest.mark.parametrize("reason", FAULTS)
def test_without_a_fast_backend_the_loader_says_why(
    reason, fast_backend, flux, start, monkeypatch, caplog
):
    start()
    FAULTS[reason](monkeypatch)
    ours = load()
    (warning,) = warnings_in(caplog)
    assert "matmul is exact on sim:0 and not int8" in warning and reason in warning
    assert torch.equal(step(ours, "flux"), step(load("exact"), "flux"))
    assert warnings_in(caplog) == [warning]
