"""LoRAs and merges through the stock nodes and patcher, in each memory mode."""

import copy
import gc
import itertools
import types

import comfy.hooks
import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.utils
import folder_paths
import psutil
import pytest
import torch
from comfy_extras import nodes_model_merging as merging
from gguf import GGMLQuantizationType as Type

from lazygguf.dequant import is_quantized
from lazygguf.loader import gguf_clip_loader, gguf_sd_loader
from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUFAdvanced
from lazygguf.ops import GGMLOps
from lazygguf.quant.tensor import packed_bytes
from support.diffusion import (
    MODELS,
    forward,
    lora_for,
    run,
    stock_model,
    weights_of,
)
from support.files import Model, densified, error
from support.originals import seeded
from support.shrunk import CASES, conditioning, fitted, stock_clip

CPU = torch.device("cpu")


def pair(name, unets, qtype=Type.Q8_0, *options):
    model = Model.of(weights_of(name), name).quantized(qtype)
    model.write(unets / "m.gguf")
    return UnetLoaderGGUFAdvanced().load_unet("m.gguf", *options)[0], stock_model(model.dense())


class Subject:
    """Our patcher and its dense twin, with the same things done to both."""

    def __init__(self, name, both):
        self.name, self.both = name, both

    def lora(self, seed):
        if self.name == "t5":
            return lora_for(self.both[1].cond_stage_model.state_dict(), seed, "text_encoders.")
        lora = lora_for(weights_of(self.name), seed)
        biases = [key for key in weights_of(self.name) if key.endswith(".bias")]
        return lora | {
            f"diffusion_model.{k[:-5]}.diff_b": seeded(f"{seed}{k}", weights_of(self.name)[k].shape)
            / 9
            for k in biases
        }

    def patched(self, lora, strength):
        load_lora = comfy.sd.load_lora_for_models
        if self.name == "t5":
            both = [load_lora(None, clip, lora, 0, strength)[1] for clip in self.both]
        else:
            both = [load_lora(model, None, lora, strength, 0)[0] for model in self.both]
        return Subject(self.name, both)

    @property
    def patcher(self):
        return self.both[0].patcher if self.name == "t5" else self.both[0]

    def as_loaded(self):
        if self.name == "t5":
            return self.both[0].cond_stage_model.encode_token_weights(
                fitted(self.both[0].tokenize("a red fox"))
            )[0]
        return forward(self.both[0], self.name)

    def run(self, which=0):
        model = self.both[which]
        return (
            conditioning(model, fitted(model.tokenize("a red fox")))
            if self.name == "t5"
            else run(model, self.name)
        )

    def check(self):
        found = self.run()
        assert error(found, self.run(1)) < 1e-5
        return found


@pytest.fixture(params=[*MODELS, "t5"])
def subject(request, unets, encoders, monkeypatch):
    if request.param != "t5":
        return Subject(request.param, pair(request.param, unets))
    CASES["t5-base"].shrink_comfyui(monkeypatch)
    model = CASES["t5-base"].model()
    for name in [name for name in model.tensors if "attn_q" in name]:
        model.tensors[name] /= 4  # T5 leaves scaling its queries to the weights.
    path = model.quantized().write(encoders / "model.gguf")
    stock = stock_clip([densified(gguf_clip_loader(path))], "stable_audio")
    return Subject("t5", (CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")[0], stock))


@pytest.fixture
def flux(unets):
    return Subject("flux", pair("flux", unets))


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
def test_a_plain_lora_never_dequantizes_or_merges_as_it_runs(share, flux, monkeypatch):
    patched = flux.patched(lora_for(weights_of("flux"), 1), 1.0).patched(
        lora_for(weights_of("flux"), 2), 1.0
    )
    expected = patched.run(1)
    patched.patcher.partially_load(CPU, patched.patcher.model_size() * share)
    monkeypatch.setattr(comfy.lora, "calculate_weight", None)
    monkeypatch.setattr("lazygguf.quant.dispatch.dequantize", None)
    assert error(patched.as_loaded(), expected) < 1e-5


@pytest.mark.parametrize("qtype", [Type.F16, Type.Q4_K], ids=lambda qtype: qtype.name)
def test_a_faint_lora_is_not_rounded_away(qtype, unets):
    subject = Subject("flux", pair("flux", unets, qtype, "default", "float32", True))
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


@pytest.mark.parametrize("resident", [True, False])
def test_saving_is_refused_and_writes_nothing(subject, resident, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    if not resident:
        monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda *_, **__: None)
    node = merging.CLIPSave() if subject.name == "t5" else merging.ModelSave()
    with pytest.raises(RuntimeError, match="cannot be saved"):
        node.save(subject.both[0], "out")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_hook_loras_are_refused_and_the_model_stays_usable(flux):
    base, patcher, hooks = (
        flux.run(),
        flux.patcher.clone(),
        comfy.hooks.create_hook_lora(lora_for(weights_of("flux"), 1), 1, 1),
    )
    patcher.register_all_hook_patches(
        hooks,
        comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Model),
        {},
        comfy.hooks.HookGroup(),
    )
    with pytest.raises(RuntimeError, match="Hook LoRAs"):
        patcher.patch_hooks(hooks)
    patcher.unpatch_hooks()
    assert torch.equal(flux.run(), base)


def test_deep_clones_and_copies(subject):
    patched = subject.patched(subject.lora(1), 1.0)
    expected = patched.run()
    assert all(
        comfy.utils.get_attr(patched.patcher.model, key) is not None
        for key in patched.patcher.model_state_dict()
    )
    if not hasattr(patched.patcher, "deepclone_multigpu"):
        pytest.skip("this ComfyUI has no deep clones")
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
    subject = Subject("flux", pair("flux", unets))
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


@pytest.fixture
def subnormals_restored():
    """torch 2.5's Inductor links with -ffast-math, which has the thread flush them from then on."""
    yield
    torch.set_flush_denormal(False)


@pytest.mark.usefixtures("subnormals_restored")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("lora", [False, True])
def test_torch_compile_makes_one_graph_once(lora, backend, unets):
    subject = Subject("flux", pair("flux", unets, Type.Q4_K))
    subject = subject.patched(lora_for(weights_of("flux"), 1), 1.0) if lora else subject
    subject.run()
    mlp, x = (
        subject.patcher.model.diffusion_model.double_blocks[0].img_mlp,
        seeded("x", (2, 3, 256)),
    )
    torch.compiler.reset()
    compiled = torch.compile(mlp, backend=backend, fullgraph=True)
    assert error(compiled(x), mlp(x)) < 1e-5
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert error(compiled(x * 2), mlp(x * 2)) < 1e-5
