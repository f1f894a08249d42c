"""A diffusers folder gives a file with which ComfyUI computes what diffusers does."""

import comfy.model_detection
import comfy.model_management
import pytest
import torch
from safetensors.torch import load_file, save_file

from lazygguf.nodes import UnetLoaderGGUF
from support import marks
from support.architectures import ARCHITECTURES
from support.diffusion import accept_small_models, stock_model
from support.files import error
from support.logs import warnings_in
from support.originals import seeded
from support.sources import edit_json, read_back

diffusers = pytest.importorskip("diffusers")

SIGMA, CONTEXT = torch.tensor([0.5]), 20 * seeded("context", (1, 32, 64))
WIDE_CONTEXT = 100 * seeded("context", (1, 5, 4096))
WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
ONE_OF_EACH = dict(num_layers=1, num_single_layers=1, num_attention_heads=2, joint_attention_dim=64)
WAN = dict(num_attention_heads=1, ffn_dim=256, num_layers=2)


def latent(*shape):
    return 20 * seeded("x", (1, *shape))


def as_tokens(x, patch):
    return torch.nn.functional.pixel_unshuffle(x, patch).flatten(2).mT


def places(side, axes):
    rows, columns = torch.meshgrid(*[torch.arange(side)] * 2, indexing="ij")
    return torch.nn.functional.pad(
        torch.stack([rows, columns], -1).view(-1, 2), (1, axes - 3)
    ).float()


def flux(theirs, ours):
    x, y, guidance = latent(16, 8, 8), torch.ones(1, 768), torch.tensor([3.0])
    ids = dict(img_ids=places(4, 3), txt_ids=torch.zeros(32, 3))
    expected = theirs(as_tokens(x, 2), CONTEXT, y, SIGMA, guidance=guidance, **ids).sample
    return as_tokens(ours(x, SIGMA, CONTEXT, y=y, guidance=guidance), 2), expected


def flux2(theirs, ours):
    x, guidance = latent(128, 4, 4), torch.tensor([3.0])
    text = torch.nn.functional.pad(torch.arange(32.0)[:, None], (3, 0))
    expected = theirs(as_tokens(x, 1), CONTEXT, SIGMA, places(4, 4), text, guidance).sample
    return as_tokens(ours(x, SIGMA, CONTEXT, guidance=guidance), 1), expected


def wan(theirs, ours):
    x = latent(16, 2, 8, 8)
    return ours(x, 1000 * SIGMA, WIDE_CONTEXT), theirs(x, 1000 * SIGMA, WIDE_CONTEXT).sample


def wan_with_an_image(theirs, ours):
    x, image, text = (
        latent(36, 2, 8, 8),
        seeded("image", (1, 257, 1280)),
        seeded("t", (1, 512, 4096)),
    )
    expected = theirs(x, 1000 * SIGMA, 1000 * text, image).sample
    return ours(x, 1000 * SIGMA, 1000 * text, clip_fea=image), expected


def wan_vace(theirs, ours):
    x, control = latent(16, 2, 8, 8), latent(96, 2, 8, 8)
    expected = theirs(x, 1000 * SIGMA, WIDE_CONTEXT, control_hidden_states=control).sample
    found = ours(x, 1000 * SIGMA, WIDE_CONTEXT, vace_context=control[:, None], vace_strength=[1])
    return found, expected


def qwen_image(theirs, ours):
    x = latent(16, 8, 8)
    expected = theirs(as_tokens(x, 2), CONTEXT, timestep=SIGMA, img_shapes=[[(1, 4, 4)]]).sample
    return as_tokens(ours(x[:, :, None], SIGMA, CONTEXT)[:, :, 0], 2), expected


def z_image(theirs, ours):
    x, context = latent(16, 16, 16), CONTEXT[..., :32]
    expected = theirs([x[0, :, None]], 1 - SIGMA, [context[0]]).sample[0]
    return ours(x, SIGMA, context, 32)[0], -expected[:, 0]


# diffusers' class and sizes, ComfyUI's model that is shrunk to fit, and how both are run.
CASES = {
    "flux": ("Flux", ONE_OF_EACH | dict(guidance_embeds=True), None, flux),
    "flux.2": ("Flux2", ONE_OF_EACH, "flux.2", flux2),
    "wan": ("Wan", WAN, None, wan),
    "wan-i2v": (
        "Wan",
        WAN | dict(in_channels=36, image_dim=1280, added_kv_proj_dim=128),
        None,
        wan_with_an_image,
    ),
    "wan-vace": ("WanVACE", WAN | dict(vace_layers=[0]), None, wan_vace),
    "qwen-image": (
        "QwenImage",
        dict(num_layers=2, num_attention_heads=1, joint_attention_dim=64),
        "qwen-image",
        qwen_image,
    ),
    "z-image": (
        "ZImage",
        dict(dim=256, n_layers=2, n_heads=8, n_kv_heads=8, cap_feat_dim=32, axes_dims=[8, 12, 12]),
        "z-image",
        z_image,
    ),
}
# What ComfyUI's detection fixes for the published Z-Image, which it knows by its width.
Z_IMAGE = dict(
    n_refiner_layers=2, rope_theta=256.0, time_scale=1000.0, multiple_of=1, ffn_dim_multiplier=8 / 3
)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def save(name):
        prefix, sizes, shrunk, _ = CASES[name]
        accept_small_models(monkeypatch)
        if shrunk:
            architecture = ARCHITECTURES[shrunk]
            if name == "z-image":
                monkeypatch.setattr(architecture, "fixed", architecture.fixed | Z_IMAGE)
            architecture.weights(monkeypatch)
        kind = "Transformer3DModel" if "wan" in name else "Transformer2DModel"
        model = getattr(diffusers, prefix + kind)(**sizes).eval()
        if name == "z-image":  # ComfyUI's is no wider than the model.
            model.t_embedder = type(model.t_embedder)(256, mid_size=256)
        model.load_state_dict({k: seeded(k, tuple(w.shape)) for k, w in model.state_dict().items()})
        model.save_pretrained(tmp_path / "transformer")
        return model, tmp_path / "transformer"

    return save


@pytest.fixture
def convert(command, unets):
    def run(folder, mix="F32"):
        status, _, errors = command("quantize", folder, "-o", unets / f"m-{mix}.gguf")
        assert status == 0, errors
        patcher = UnetLoaderGGUF().load_unet(f"m-{mix}.gguf")[0]
        comfy.model_management.load_models_gpu([patcher], force_full_load=True)
        return patcher.model.diffusion_model

    return run


@pytest.mark.parametrize("name", marks.everyday(CASES, ["flux.2", "wan"]))
def test_comfyui_computes_what_diffusers_does(name, saved, convert, caplog):
    theirs, folder = saved(name)
    for mix, limit in (("F32", 1e-4), ("Q8_0", 0.03)):
        assert error(*CASES[name][3](theirs, convert(folder, mix))) < limit
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("name", marks.everyday(["flux", "z-image"], ["flux"]))
def test_the_tensors_are_those_of_comfyuis_own_map(name, saved, convert, unets):
    folder = saved(name)[1]
    expected = comfy.model_detection.convert_diffusers_mmdit(load_file(folder / WEIGHTS_FILE))
    if expected is None:
        pytest.skip("this ComfyUI has no map for it")
    convert(folder)
    found = {
        k.replace("norm.scale", "norm.weight"): v
        for k, (_, v) in read_back(unets / "m-F32.gguf")[1].items()
    }
    expected = {key.replace("norm.scale", "norm.weight"): value for key, value in expected.items()}
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key], expected[key]) for key in expected)


SD3 = dict(num_layers=2, num_attention_heads=2, joint_attention_dim=64, caption_projection_dim=128)
AURA = dict(
    num_mmdit_layers=1, num_single_dit_layers=1, attention_head_dim=32, num_attention_heads=2
)
PIXART = dict(num_layers=1, num_attention_heads=16, attention_head_dim=72, cross_attention_dim=1152)
LEFT_TO_COMFYUI = {
    "sd3.5": ("SD3", SD3 | dict(pos_embed_max_size=6, sample_size=8)),
    "auraflow": ("AuraFlow", AURA | dict(caption_projection_dim=64, pos_embed_max_size=36)),
    "pixart": ("PixArt", PIXART | dict(caption_channels=64, sample_size=64)),
}


@marks.matrix
@pytest.mark.parametrize("name", LEFT_TO_COMFYUI)
def test_a_folder_that_comfyui_converts_samples_as_in_stock(
    name, command, unets, monkeypatch, tmp_path
):
    (prefix, sizes), architecture = LEFT_TO_COMFYUI[name], ARCHITECTURES[name]
    if name == "pixart":  # ComfyUI's map is for the published width.
        monkeypatch.setattr(architecture, "fixed", dict(caption_channels=64))
    architecture.weights(monkeypatch)
    model = getattr(diffusers, f"{prefix}Transformer2DModel")(**sizes)
    model.load_state_dict({k: seeded(k, tuple(w.shape)) for k, w in model.state_dict().items()})
    model.save_pretrained(tmp_path / "transformer")
    assert command("quantize", tmp_path / "transformer", "-o", unets / "m-Q8_0.gguf")[0] == 0
    expected = architecture.sample(stock_model(model.state_dict()))
    assert error(architecture.sample(UnetLoaderGGUF().load_unet("m-Q8_0.gguf")[0]), expected) < 0.06


def test_qwen_image_edit_2511_is_known_by_its_config(saved, convert):
    folder = saved("qwen-image")[1]
    edit_json(folder / "config.json", lambda config: config.update(zero_cond_t=True))
    assert convert(folder).default_ref_method == "index_timestep_zero"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"new_embedder.weight": torch.ones(2)}, "has the tensors new_embedder.weight too"),
        ({"transformer_blocks.0.attn.to_k.weight": None}, "img_attn.qkv.weight is missing"),
    ],
)
def test_a_folder_that_differs_is_refused(changes, message, saved, command, unets):
    folder = saved("flux")[1]
    weights = {k: w.clone() for k, w in load_file(folder / WEIGHTS_FILE).items()} | changes
    save_file({k: w for k, w in weights.items() if w is not None}, folder / WEIGHTS_FILE)
    status, _, errors = command("quantize", folder, "-o", unets / "m.gguf")
    assert status == 1 and message in errors and "diffusers' format" in errors
