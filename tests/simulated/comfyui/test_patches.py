"""Each route by which a patch reaches a layer, in each memory mode, and where its tensors go.

The expected values are stock ComfyUI's with dense weights, on the CPU.
"""

import gc
import weakref

import comfy.hooks
import comfy.lora
import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.cli_args import args

from lazygguf.dequant import is_quantized
from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUFAdvanced
from support import marks
from support.diffusion import forward, lora_for, prompt, sample, step, weights_of
from support.files import densified, error
from support.originals import seeded
from support.saving import assert_alike, saved_diffs, saved_weights
from support.shrunk import CASES, comfy_encoder, generated, stock_clip
from support.simulated.device import DEVICE, STATE, counting
from support.simulated.machine import DYNAMIC_MODES, RESIDENT_MODES, in_modes
from support.simulated.streams import ORDER
from support.twins import Subject, as_other_packs_load, patched
from support.versions import comfyui_module

SCHEDULE = (1.0, 0.0, -0.5)


def load(*options):
    return UnetLoaderGGUFAdvanced().load_unet("m.gguf", *options)[0]


@pytest.fixture
def flux(unets):
    """Its twin is for the CPU, so it has to run before the machine starts."""
    return Subject.of_model("flux", unets)


@pytest.fixture(scope="module")
def lora():
    """It is a third of the model's size, so that its bytes show."""
    return lora_for(weights_of("flux"), 1, rank=16)


def size_of(lora):
    return sum(tensor.nbytes for key, tensor in lora.items() if not key.endswith("alpha"))


def kinds_of_patch():
    """A plain LoRA with biases everywhere, under a LoKr and a diff on one layer each."""
    block = "diffusion_model.double_blocks.0.img_attn"
    shapes = {"qkv.lokr_w1": (8, 8), "qkv.lokr_w2": (96, 32), "proj.diff": (256, 256)}
    return {f"{block}.{key}": seeded(key, shape) for key, shape in shapes.items()}


@pytest.fixture
def cases(flux):
    """LoRAs to stack, and the twin's output with them."""
    stacks = {"one": [flux.lora(1)], "other kinds": [flux.lora(2), kinds_of_patch()], "none": []}
    return {
        name: (loras, step(patched(flux.both[1], *loras), "flux")) for name, loras in stacks.items()
    }


def test_clones_that_share_the_model_take_turns(cases, start):
    base = start().fit(load())
    first = step(base, "flux")
    clones = {name: patched(base, *loras) for name, (loras, _) in cases.items()}
    for name in ("one", "other kinds", "one", "none", "other kinds"):
        assert error(step(clones[name], "flux"), cases[name][1]) < 1e-5
    assert torch.equal(step(base, "flux"), first)


@pytest.mark.parametrize("share", [0.4, 1e9], ids=["a part", "all"])
@pytest.mark.parametrize("name", marks.everyday(["one", "other kinds"], ["other kinds"]))
def test_eviction_keeps_the_patches(name, share, cases, start):
    machine, (loras, expected) = start(), cases[name]
    base = machine.fit(load())
    first, patcher = step(base, "flux"), patched(base, *loras)
    step(patcher, "flux")
    held, loaded = machine.held, patcher.loaded_size()
    freed = patcher.partially_unload(torch.device("cpu"), loaded * share)
    if machine.keeps_weights:
        assert (held - machine.held) / loaded == pytest.approx(freed / loaded, abs=0.02)
    assert error(forward(patcher, "flux"), expected) < 1e-5
    assert error(step(patcher, "flux"), expected) < 1e-5
    assert torch.equal(step(base, "flux"), first)


def test_another_pack_calls_patch_weight_to_device(flux, lora, start):
    expected = step(patched(flux.both[1], lora), "flux")
    base = start().fit(load())
    first, patcher = step(base, "flux"), patched(base, lora)
    comfy.model_management.unload_all_models()
    for key in patcher.patches:
        patcher.patch_weight_to_device(key, device_to=DEVICE)
    assert error(forward(patcher, "flux"), expected) < 1e-5
    assert is_quantized(patcher.model.diffusion_model.img_in.weight)
    patcher.unpatch_model(patcher.offload_device)
    assert torch.equal(step(base, "flux"), first)


@pytest.mark.parametrize("loader", marks.everyday(["ours", "another pack's"], ["ours"]))
def test_hooks_on_a_model(loader, flux, start, unets):
    lora = flux.lora(1)
    expected = flux.patched(lora, 1.0).with_hooks(1, SCHEDULE)
    machine = start()
    base = machine.fit(load() if loader == "ours" else as_other_packs_load(unets / "m.gguf"))
    first = step(base, "flux")
    assert error(Subject("flux", [patched(base, lora)]).with_hooks(0, SCHEDULE), expected) < 1e-5
    assert torch.equal(step(base, "flux"), first)


def test_a_lora_and_hooks_on_an_encoder(start, encoders, monkeypatch):
    t5 = Subject.of_t5(encoders, monkeypatch)
    lora = t5.lora(1)
    plain, hooked = t5.patched(lora, 1.0).run(1), t5.patched(lora, 1.0).with_hooks(1, SCHEDULE)
    machine = start()
    machine.stream_tiny_layers()
    ours = Subject("t5", [CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")[0]] * 2)
    machine.fit(ours.patcher)
    first = ours.run()
    assert error(ours.patched(lora, 1.0).run(), plain) < 1e-5
    assert error(ours.patched(lora, 1.0).with_hooks(0, SCHEDULE), hooked) < 1e-5
    assert torch.equal(ours.run(), first)


def test_an_encoder_that_is_sent_to_the_cpu_keeps_its_lora(start, encoders, monkeypatch):
    nodes_multigpu = comfyui_module("comfy_extras.nodes_multigpu")
    t5 = Subject.of_t5(encoders, monkeypatch)
    lora = t5.lora(1)
    expected = t5.patched(lora, 1.0).run(1)
    start()
    ours = Subject("t5", [CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")[0]])
    (moved,) = nodes_multigpu.SelectCLIPDeviceNode.execute(ours.patched(lora, 1.0).both[0], "cpu")
    assert error(Subject("t5", [moved]).run(), expected) < 1e-5


def test_saving(flux, start, tmp_path, monkeypatch):
    lora = flux.lora(1)
    weights = saved_weights(flux.patched(lora, 1.0), tmp_path, monkeypatch)[1]
    diffs = saved_diffs(flux, "full_diff", tmp_path, monkeypatch)[1]
    ours = Subject("flux", [start().fit(load())])
    (found,) = saved_weights(ours.patched(lora, 1.0), tmp_path, monkeypatch)
    assert_alike(found, weights, 1e-6)
    assert_alike(*saved_diffs(ours, "full_diff", tmp_path, monkeypatch), diffs, 1e-3)


@in_modes(*RESIDENT_MODES)
@pytest.mark.parametrize("patch_on_device", marks.everyday([False, True], [False]))
def test_a_resident_lora_is_sent_once_counted_and_freed(patch_on_device, flux, lora, start):
    machine = start()
    base = load("default", "default", patch_on_device)
    # With --highvram, ComfyUI has built the dense layers on the device by now.
    patcher, already_there, loading = patched(base, lora), machine.held, counting()
    size = patcher.model_size()
    assert size == base.model_size() + size_of(lora) == patcher.clone().model_size()
    step(patcher, "flux")
    stepping = counting()
    forward(patcher, "flux")
    inputs = stepping.uploaded
    assert inputs < 10_000 and 0.99 < (already_there + loading.uploaded - inputs) / size < 1.02
    assert machine.held / size == pytest.approx(1, abs=0.02)
    assert patcher.loaded_size() / size == pytest.approx(1, abs=0.02)

    changing = counting()
    step(weaker := patched(base, lora, strength=0.5), "flux")
    assert changing.uploaded < 0.01 * size and changing.downloaded < 0.01 * size
    step(base, "flux")
    assert machine.held / base.model_size() == pytest.approx(1, abs=0.02)
    step(weaker, "flux")
    comfy.model_management.unload_all_models()
    if machine.mode != "highvram":  # There, a model's offload device is the GPU.
        assert machine.held < 0.01 * size
    else:
        assert machine.held < 1.02 * base.model_size()


@in_modes("full")
def test_hooks_send_their_loras_once_for_all_steps(flux, lora, start):
    start()
    patcher, counts = load(), counting()
    other = lora_for(weights_of("flux"), 2, rank=16)
    hooks = [comfy.hooks.create_hook_lora(each, 1, 0) for each in (lora, other)]
    sample(patcher, "flux", [prompt("flux", hooks=each) for each in hooks])
    size = load().model_size() + 2 * size_of(lora)
    assert counts.uploaded / size == pytest.approx(1, abs=0.02) == patcher.loaded_size() / size


@in_modes("partial", "novram", "dynamic-evicted")
def test_an_offloaded_lora_is_sent_with_its_weight_from_pinned_memory(flux, lora, start):
    machine = start()
    patcher = machine.fit(patched(load(), lora))
    step(patcher, "flux")
    size, counts = patcher.model_size(), counting()
    step(patcher, "flux")
    assert (counts.uploaded + patcher.loaded_size()) / size == pytest.approx(1, abs=0.02)
    assert counts.uploaded_unpinned / size < 0.01 and counts.waits == 1
    assert machine.held < 0.5 * size
    patcher.detach()
    assert not STATE.pinned


@in_modes("novram", "dynamic-evicted")
@pytest.mark.parametrize("allocator", ["cudaMallocAsync", "native"])
def test_what_comes_on_an_offload_stream_is_freed_only_after_that_waits(
    allocator, cases, start, monkeypatch
):
    monkeypatch.setattr(args, "cuda_malloc", allocator == "cudaMallocAsync")
    start()
    loras, expected = cases["other kinds"]
    assert error(step(patched(load(), *loras), "flux"), expected) < 1e-5
    gc.collect()
    assert not ORDER.races, ORDER.races[0]
    assert all(stream.queued for stream in comfy.model_management.STREAMS[DEVICE])


@in_modes("dynamic")
def test_a_lora_leaves_when_dynamic_vram_takes_its_layer_away(flux, lora, start):
    machine = start()
    expected = step(patcher := patched(load(), lora), "flux")
    machine.vbar_budget = 0
    patcher.model.dynamic_vbars[DEVICE].free_memory(1 << 40)
    assert torch.equal(forward(patcher, "flux"), expected)
    assert patcher.loaded_size() < 0.01 * patcher.model_size()


def test_nothing_is_merged_and_a_dropped_model_frees_all(flux, lora, start, monkeypatch):
    machine = start()
    monkeypatch.setattr(comfy.lora, "calculate_weight", None)
    patcher = machine.fit(patched(load(), lora))
    step(patcher, "flux")
    patcher.partially_unload(torch.device("cpu"), patcher.loaded_size() // 2)
    forward(patcher, "flux")
    comfy.model_management.unload_all_models()
    model = weakref.ref(patcher.model)
    del patcher
    gc.collect()
    assert model() is None and not STATE.pinned


@in_modes("dynamic")
def test_a_layer_that_comfyui_would_capture_in_a_cuda_graph_copies_nothing(
    start, encoders, monkeypatch
):
    """It captures a block once `cast_modules_with_vbar` finds all of it resident."""
    comfy_encoder("llama.BaseGenerate")
    case = CASES["qwen3-0.6b"]
    weights = densified(gguf_clip_loader(case.install(encoders, monkeypatch)))
    stock = stock_clip([weights], case.type)
    lora = lora_for(stock.cond_stage_model.state_dict(), 1, "text_encoders.")
    expected = generated(comfy.sd.load_lora_for_models(None, stock, lora, 0, 3)[1])
    assert expected != generated(stock)
    start().stream_tiny_layers()
    clip = CLIPLoaderGGUF().load_clip("model.gguf", case.type)[0]
    clip, uploads = comfy.sd.load_lora_for_models(None, clip, lora, 0, 3)[1], []

    def before(block, _):
        layers = [layer for layer in block.modules() if hasattr(layer, "_v")]
        block.was_resident = all(layer._v_signature is not None for layer in layers)
        counting()

    def after(block, *_):
        if block.was_resident:
            uploads.append(STATE.counts.uploaded + STATE.counts.waits)

    for block in clip.cond_stage_model.qwen3_06b.transformer.model.layers:
        block.register_forward_pre_hook(before)
        block.register_forward_hook(after)
    assert generated(clip) == expected and len(uploads) > 5 and not any(uploads)


@in_modes(*DYNAMIC_MODES)
def test_multigpu_loads_a_dual_encoder_to_no_device(start, encoders, monkeypatch):
    t5 = Subject.of_t5(encoders, monkeypatch)
    expected = t5.run(1)
    start()
    ours = Subject("t5", [CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")[0]])
    ours.patcher.load(force_patch_weights=True)
    assert error(ours.run(), expected) < 1e-5


@pytest.mark.parametrize("has_run", [False, True], ids=["before its first run", "after it"])
def test_assigning_a_weights_data(has_run, flux, lora, start):
    def assign(model):
        weight = model.model.diffusion_model.double_blocks[0].img_attn.proj.weight
        weight.data = seeded("new", weight.shape).to(weight.device)

    assign(flux.both[1])
    expected = [step(model, "flux") for model in (flux.both[1], patched(flux.both[1], lora))]
    ours = start().fit(load())
    if has_run:
        step(ours, "flux")
    assign(ours)
    for model, wanted in zip(
        (ours, patched(ours, lora), ours), [*expected, expected[0]], strict=True
    ):
        assert error(step(model, "flux"), wanted) < 1e-5


@in_modes("novram")
@pytest.mark.parametrize("replaced", ["data", "parameter"])
def test_a_pinned_weight_that_is_replaced_is_unpinned(replaced, flux, start):
    start()
    ours = load()
    step(ours, "flux")
    layer = ours.model.diffusion_model.double_blocks[0].img_attn.proj
    address, new = layer.weight.data_ptr(), seeded("new", layer.weight.shape)
    assert address in STATE.pinned
    if replaced == "data":
        layer.weight.data = new
    else:
        layer.weight = torch.nn.Parameter(new, requires_grad=False)
    gc.collect()
    assert address not in STATE.pinned and address not in comfy.model_management.PINNED_MEMORY
