"""LoRAs and merges through the stock nodes and patcher, in each memory mode."""

import copy
import gc
import itertools
import types

import comfy.controlnet
import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import gguf
import psutil
import pytest
import torch
from comfy.cldm.cldm import ControlNet
from comfy.weight_adapter import LoRAAdapter
from comfy_extras import nodes_model_merging as merging
from gguf import GGMLQuantizationType as Type
from torch.nn import functional

from lazygguf.dequant import is_quantized
from lazygguf.loader import gguf_sd_loader
from lazygguf.nodes import GGUFModelPatcher, UnetLoaderGGUFAdvanced
from lazygguf.ops import GGMLOps, GGMLTensor
from lazygguf.quant.samples import random_rows
from lazygguf.quant.tensor import pack_halves, packed_bytes
from support.diffusion import (
    BUILD,
    SDXL,
    forward,
    lora_for,
    prompt,
    run,
    sample,
    stock_model,
    weights_of,
)
from support.files import Model, error
from support.originals import seeded
from support.twins import Subject
from support.versions import comfyui_lacks

CPU = torch.device("cpu")


def test_one_lora_two_another_strength_and_none(subject):
    base, size = subject.check(), subject.patcher.model_size()
    one = subject.patched(subject.lora(1), 1.0)
    results = [
        base,
        one.check(),
        one.patched(subject.lora(2), 0.7).check(),
        subject.patched(subject.lora(1), -0.4).check(),
    ]
    assert all(error(a, b) > 1e-2 for a, b in itertools.pairwise(results))
    assert comfy.model_management.module_size(subject.patcher.model) == size
    assert torch.equal(subject.run(), base)


def test_partly_unloaded_and_reloaded(subject):
    base, patched = subject.run(), subject.patched(subject.lora(1), 1.0)
    expected = patched.run(1)
    patcher, size = patched.patcher, patched.patcher.model_size()
    patched.run()
    assert patcher.partially_unload(CPU, size // 2) > 0
    assert error(patched.as_loaded(), expected) < 1e-5
    for more in (size // 8, size):
        patcher.partially_load(CPU, more)
        assert error(patched.as_loaded(), expected) < 1e-5
    patcher.unpatch_model(CPU)
    assert torch.equal(subject.as_loaded(), base)


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("share", [1e-9, 0.5], ids=["lowvram", "partial"])
def test_loaded_partly_after_a_full_load(share, forced, subject):
    base, patched = subject.run(), subject.patched(subject.lora(1), 1.0)
    expected = patched.run(1)
    comfy.model_management.unload_all_models()
    patched.patcher.partially_load(
        CPU, patched.patcher.model_size() * share, force_patch_weights=forced
    )
    assert patched.patcher.model.model_lowvram and error(patched.as_loaded(), expected) < 1e-5
    patched.patcher.detach()
    assert torch.equal(subject.run(), base)


@pytest.mark.parametrize("share", [1e-9, 2])
def test_a_plain_lora_is_never_merged_and_dequantizes_nothing(share, flux, monkeypatch):
    patched = flux.patched(lora_for(weights_of("flux"), 1), 1.0).patched(
        lora_for(weights_of("flux"), 2), 1.0
    )
    expected = patched.run(1)
    monkeypatch.setattr(comfy.lora, "calculate_weight", None)
    monkeypatch.setattr("lazygguf.quant.dispatch.dequantize", None)
    size = patched.patcher.model_size()
    patched.patcher.partially_load(CPU, size * share)
    assert error(patched.as_loaded(), expected) < 1e-5
    patched.patcher.partially_unload(CPU, size // 2)
    assert error(patched.as_loaded(), expected) < 1e-5


@pytest.mark.parametrize("qtype", [Type.F16, Type.Q4_K], ids=lambda qtype: qtype.name)
def test_a_faint_lora_is_not_rounded_away(qtype, unets):
    subject = Subject.of_model("flux", unets, qtype, "default", "float32", True)
    faint = subject.patched(lora_for(weights_of("flux"), 1), 0.002)
    assert error(faint.run() - subject.run(), faint.run(1) - subject.run(1)) < 1e-2


QKV = "diffusion_model.double_blocks.0.img_attn.qkv"
KINDS = {
    "loha": {
        f"{QKV}.hada_w{n}_{x}": shape
        for n in (1, 2)
        for x, shape in (("a", (768, 4)), ("b", (4, 256)))
    },
    "lokr": {f"{QKV}.lokr_w1": (8, 8), f"{QKV}.lokr_w2": (96, 32)},
    "dora": {
        f"{QKV}.lora_up.weight": (768, 4),
        f"{QKV}.lora_down.weight": (4, 256),
        f"{QKV}.dora_scale": (768, 1),
    },
    "diff": {f"{QKV}.diff": (768, 256)},
    # Under this name of diffusers', ComfyUI gives the patch the function `swap_scale_shift`.
    "with a function": {
        "transformer.norm_out.linear.lora_B.weight": (512, 4),
        "transformer.norm_out.linear.lora_A.weight": (4, 256),
    },
    "a slice": {
        f"transformer.transformer_blocks.0.attn.to_{x}.lora_{half}.weight": shape
        for x in "kv"
        for half, shape in (("B", (256, 4)), ("A", (4, 256)))
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_alone_and_over_a_plain_one(kind, flux):
    lora = {key: seeded(key, shape) for key, shape in KINDS[kind].items()}
    assert error(flux.patched(lora, 0.8).check(), flux.run()) > 1e-3
    flux.patched(flux.lora(1), 1.0).patched(lora, 0.8).check()
    assert is_quantized(flux.patcher.model.diffusion_model.double_blocks[0].img_attn.qkv.weight)


def test_a_lora_that_also_scales_the_base_weight(flux):
    lora = {f"{QKV}.lora_up.weight": seeded("up", (768, 4))}
    lora[f"{QKV}.lora_down.weight"] = seeded("down", (4, 256))
    patches = comfy.lora.load_lora(lora, {QKV: f"{QKV}.weight"})
    scaled = Subject("flux", [model.clone() for model in flux.both])
    for patcher in scaled.both:
        patcher.add_patches(patches, strength_patch=1.0, strength_model=0.5)
    assert error(scaled.check(), flux.patched(lora, 1.0).run()) > 1e-3


def test_a_lora_that_widens_a_layer(flux):
    patch = {
        "diffusion_model.img_in.weight": ("diff", (torch.ones(256, 128), {"pad_weight": True}))
    }
    base, weights = flux.run(), []
    for patcher in (model.clone() for model in flux.both):
        patcher.add_patches(patch)
        comfy.model_management.load_models_gpu([patcher])
        weights.append(patcher.model.diffusion_model.img_in(torch.ones(1, 128)))
    assert error(*weights) < 1e-6 and torch.equal(flux.run(), base)


def test_weight_wrappers_come_after_the_lora(flux):
    patched = flux.patched(flux.lora(1), 1.0)
    for patcher in patched.both:
        patcher.add_weight_wrapper(f"{QKV}.weight", lambda weight: weight * 0.5)
    patched.check()


def test_merging_two_models_one_with_a_lora(flux, unets):
    other = Model.of(
        {key: value.flip(0).contiguous() for key, value in weights_of("flux").items()}
    ).quantized(Type.Q5_1)
    other.write(unets / "other.gguf")
    second = Subject(
        "flux", (UnetLoaderGGUFAdvanced().load_unet("other.gguf")[0], stock_model(other.dense()))
    )
    second = second.patched(flux.lora(1), 1.0)
    second.run()
    merged = [
        merging.ModelMergeSimple().merge(a, b, 0.5)[0]
        for a, b in zip(flux.both, second.both, strict=True)
    ]
    assert error(Subject("flux", merged).check(), flux.run()) > 1e-2


def test_deep_clones_and_copies(subject):
    patched = subject.patched(subject.lora(1), 1.0)
    expected = patched.run()
    assert all(
        comfy.utils.get_attr(patched.patcher.model, key) is not None
        for key in patched.patcher.model_state_dict()
    )
    if not hasattr(patched.patcher, "deepclone_multigpu"):
        comfyui_lacks("deepclone_multigpu")
    twin = patched.patcher.deepclone_multigpu()
    assert twin.model is not patched.patcher.model
    if subject.name != "t5":
        assert torch.equal(run(twin, subject.name), expected)
        copied = types.SimpleNamespace(
            model=types.SimpleNamespace(diffusion_model=copy.deepcopy(twin.model.diffusion_model))
        )
        assert torch.equal(forward(copied, subject.name), expected)


def test_comfyui_can_unpin_the_packed_bytes_by_the_weight(flux):
    weight = flux.patcher.model.diffusion_model.img_in.weight
    assert (weight.data_ptr(), weight.nbytes) == (packed_bytes(weight).data_ptr(), 256 * 2 * 34)


def test_moving_a_layer_moves_its_bytes(flux):
    layer = copy.deepcopy(flux.patcher.model.diffusion_model.img_in).to("meta")
    assert (
        packed_bytes(layer.weight).is_meta
        and layer.bias.is_meta
        and isinstance(layer.weight, torch.nn.Parameter)
    )


def test_unloading_releases_the_file(unets):
    subject = Subject.of_model("flux", unets)
    before = (unets / "m.gguf").read_bytes()
    subject.patched(subject.lora(1), 1.0).run()
    subject.run()
    del subject
    comfy.model_management.unload_all_models()
    gc.collect()
    assert str(unets / "m.gguf") not in [file.path for file in psutil.Process().open_files()]
    assert (unets / "m.gguf").rename(unets / "renamed.gguf").read_bytes() == before


def test_the_layers_alone_on_a_plain_patcher_are_right_too(flux, unets):
    plain = comfy.sd.load_diffusion_model_state_dict(
        gguf_sd_loader(unets / "m.gguf")[0], {"custom_operations": GGMLOps}
    )
    subject = Subject("flux", (plain, flux.both[1]))
    base = subject.check()
    subject.patched(subject.lora(1), 1.0).check()
    assert torch.equal(subject.run(), base)


def test_a_copied_layer_keeps_its_lora_when_the_model_loses_it(flux):
    flux.patched(flux.lora(1), 1.0).run()
    layer, x = flux.patcher.model.diffusion_model.img_in, seeded("x", (3, 64))
    expected, twin = layer(x), copy.deepcopy(layer)
    flux.run()
    assert torch.equal(twin(x), expected) and error(layer(x), expected) > 1e-2


def test_a_shallow_copy_of_the_patcher_has_patches_of_its_own(flux):
    patched = flux.patched(flux.lora(1), 1.0)
    shallow = copy.copy(flux.patcher)
    shallow.patches, shallow.patches_uuid = patched.patcher.patches, patched.patcher.patches_uuid
    assert error(run(shallow, "flux"), patched.run(1)) < 1e-5


def test_code_that_reads_the_weight_gets_the_patched_values(flux):
    """As `BaseGenerate.logits`, a Control-LoRA and CLIP's position embedding do."""
    patched = flux.patched(flux.lora(1), 1.0)
    patched.check()
    ours, stock = (patcher.model.diffusion_model.img_in for patcher in patched.both)
    x = seeded("x", (3, 64))
    cast, bias = comfy.ops.cast_bias_weight(ours, x)
    assert error(functional.linear(x, cast, bias), stock(x)) < 1e-5
    assert error(ours.weight[:5], stock.weight[:5]) < 1e-5
    fresh = GGMLOps.Linear(64, 256)
    fresh.load_state_dict(ours.state_dict())
    flux.run()
    assert error(fresh(x), stock(x)) < 1e-5 and error(ours(x), stock(x)) > 1e-2


def patched_layer(layer, weight, patches):
    model = torch.nn.Sequential(layer)
    model.load_state_dict({"0.weight": weight})
    patcher = GGUFModelPatcher.clone(comfy.model_patcher.ModelPatcher(model, CPU, CPU))
    patcher.add_patches(patches)
    patcher.load(CPU, full_load=True)
    return patcher


def adapter(up, down):
    return LoRAAdapter(set(), (up, down, None, None, None, None))


@pytest.mark.parametrize(
    "offset", [None, (0, 8, 16), (1, 32, 32)], ids=["whole", "rows", "columns"]
)
@pytest.mark.parametrize("kind", ["Linear", "Embedding"])
def test_a_lora_on_a_part_of_a_weight_leaves_it_packed(kind, offset, monkeypatch):
    data, shape = random_rows(Type.Q8_0, 40, 64), [40, 64]
    if offset:
        shape[offset[0]] = offset[2]
    lora = adapter(seeded("up", (shape[0], 4)), seeded("down", (4, shape[1])))
    dense = torch.from_numpy(gguf.dequantize(data, Type.Q8_0))
    merged = comfy.lora.calculate_weight([(1.0, lora, 1.0, offset, None)], dense, "")
    layer = GGMLOps.Linear(64, 40, bias=False) if kind == "Linear" else GGMLOps.Embedding(40, 64)
    weight = GGMLTensor.pack(torch.tensor(data), Type.Q8_0, (40, 64))
    patcher = patched_layer(layer, weight, {("0.weight", offset): lora})
    monkeypatch.setattr(comfy.lora, "calculate_weight", None)
    if kind == "Linear":
        assert error(patcher.model(torch.eye(64)), merged.T) < 1e-6
    else:
        assert error(patcher.model(torch.arange(40).view(5, 8)), merged.view(5, 8, 64)) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "patch_dtype", "size"),
    [(torch.float16, None, 3e3), (torch.float16, None, 1e-2), (torch.float32, "float16", 1e6)],
)
def test_float16_neither_overflows_nor_loses_a_lora(dtype, patch_dtype, size):
    """`down` sums 256 like values, which a small `up` then scales back."""
    up, down = seeded("up", (32, 4)) * 1e-3, seeded("down", (4, 256)).abs() + 1
    layer = GGMLOps(patch_dtype=patch_dtype).Linear(256, 32, bias=False)
    zeros = pack_halves(torch.zeros(32, 256, dtype=torch.float16))
    patcher = patched_layer(layer, zeros, {"0.weight": adapter(up.half(), down.half())})
    x = torch.full((2, 256), size)
    assert error(patcher.model(x.to(dtype)), x @ (up @ down).T) < 2e-3


def test_gradients_pass_through_a_patched_layer():
    with torch.inference_mode(False):
        data, up, down = random_rows(Type.Q8_0, 40, 64), torch.ones(40, 4), seeded("d", (4, 64))
        weight = GGMLTensor.pack(torch.tensor(data), Type.Q8_0, (40, 64))
        layer = GGMLOps.Linear(64, 40, bias=False)
        patcher = patched_layer(layer, weight, {"0.weight": adapter(up, down)})
        x = torch.ones(2, 3, 64, requires_grad=True)
        patcher.model(x).sum().backward()
    merged = torch.from_numpy(gguf.dequantize(data, Type.Q8_0)) + up @ down
    assert error(x.grad[0, 0], merged.sum(0)) < 1e-5


def test_a_control_lora_borrows_packed_weights_with_their_lora(unets):
    sdxl = Subject.of_model("sdxl", unets)
    patched = sdxl.patched(lora_for(weights_of("sdxl"), 1), 1.0)
    config = {key: value for key, value in SDXL.items() if key != "out_channels"}
    shapes = ControlNet(**config, hint_channels=3, **BUILD).state_dict()
    own = {
        key: seeded(key, tuple(w.shape))
        for key, w in shapes.items()
        if key not in weights_of("sdxl")
    }
    for key in [key for key in shapes if key.endswith("to_q.weight")]:
        own[key.replace("weight", "up")] = seeded(f"up{key}", (len(shapes[key]), 4))
        own[key.replace("weight", "down")] = seeded(f"down{key}", (4, shapes[key].shape[1]))
    control = comfy.controlnet.ControlLora(own).set_cond_hint(seeded("hint", (1, 3, 64, 64)) * 20)
    ours, stock = (
        sample(model, "sdxl", [prompt("sdxl", control=control)]) for model in patched.both
    )
    assert error(ours, stock) < 1e-5 < error(sample(patched.both[1], "sdxl"), stock) / 100
