"""Small diffusion models that ComfyUI detects from their weights, as GGUF and as dense twins."""

import functools

import comfy.model_detection
import comfy.model_management
import comfy.ops
import comfy.sample
import comfy.sd
import comfy.supported_models
import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.wan.model import WanModel

from .originals import seeded

BUILD = dict(dtype=torch.float32, device="meta", operations=comfy.ops.manual_cast)
SDXL = dict(
    image_size=32,
    in_channels=4,
    out_channels=4,
    model_channels=64,
    num_res_blocks=[1, 1],
    channel_mult=[1, 2],
    transformer_depth=[0, 1],
    transformer_depth_output=[0, 0, 1, 1],
    transformer_depth_middle=1,
    context_dim=64,
    use_spatial_transformer=True,
    use_linear_in_transformer=True,
    num_head_channels=64,
    legacy=False,
    num_classes="sequential",
    adm_in_channels=2816,
)
FLUX = dict(
    in_channels=16,
    out_channels=16,
    vec_in_dim=768,
    context_in_dim=64,
    hidden_size=256,
    mlp_ratio=4.0,
    num_heads=2,
    depth=1,
    depth_single_blocks=1,
    axes_dim=[16, 56, 56],
    theta=10000,
    patch_size=2,
    qkv_bias=True,
    guidance_embed=False,
    txt_ids_dims=[],
)
MODELS = {
    "flux": lambda: Flux(**FLUX, **BUILD),
    "wan": lambda: WanModel(dim=128, ffn_dim=256, num_heads=1, num_layers=2, **BUILD),
    "sdxl": lambda: UNetModel(**SDXL, **BUILD),
}
LATENTS = {"flux": (1, 16, 8, 8), "wan": (1, 16, 1, 8, 8), "sdxl": (1, 4, 8, 8)}
CONTEXT = {"flux": 64, "wan": 4096, "sdxl": 64}


@functools.cache
def weights_of(name):
    return {
        key: seeded(key, tuple(value.shape)) for key, value in MODELS[name]().state_dict().items()
    }


def accept_small_models(monkeypatch):
    """ComfyUI lists SDXL by its sizes, and 0.8.0 gives every Flux 24 heads."""
    sdxl, flux = comfy.supported_models.SDXL, comfy.supported_models.Flux
    sizes = {key: SDXL[key] for key in ("model_channels", "transformer_depth", "context_dim")}
    monkeypatch.setattr(sdxl, "unet_config", sdxl.unet_config | sizes)
    monkeypatch.setattr(flux, "unet_extra_config", {"num_heads": FLUX["num_heads"]})


def stock_model(weights):
    return comfy.sd.load_diffusion_model_state_dict(
        {key: value.clone() for key, value in weights.items()}
    )


def forward(patcher, name):
    """One step of the model, as the patcher has it loaded now."""
    x, context = seeded("x", LATENTS[name]) * 20, seeded("context", (1, 5, CONTEXT[name])) * 20
    vector = {"flux": {"y": torch.ones(1, 768)}, "sdxl": {"y": torch.ones(1, 2816)}}.get(name, {})
    device = getattr(patcher, "load_device", "cpu")
    inputs = {key: value.to(device) for key, value in (vector | {"context": context}).items()}
    return patcher.model.diffusion_model(
        x.to(device), torch.tensor([0.5]).to(device), transformer_options={}, **inputs
    ).cpu()


def step(patcher, name):
    """With as much of the model loaded as ComfyUI finds room for."""
    comfy.model_management.load_models_gpu([patcher])
    return forward(patcher, name)


def run(patcher, name):
    comfy.model_management.load_models_gpu([patcher], force_full_load=True)
    return forward(patcher, name)


def prompt(name, seed=0, **extras):
    """One entry of a conditioning."""
    pooled = torch.ones(1, 1280 if name == "sdxl" else 768)
    return [seeded(f"prompt{seed}", (1, 5, CONTEXT[name])) * 20, {"pooled_output": pooled} | extras]


def sample(patcher, name, positive=None):
    """What three steps of ComfyUI's sampler make of some noise."""
    noise, positive = seeded("noise", LATENTS[name]) * 3, positive or [prompt(name)]
    latent = torch.zeros_like(noise)
    return comfy.sample.sample(
        patcher, noise, 3, 1.0, "euler", "simple", positive, positive, latent, disable_pbar=True
    )


def lora_for(shapes, seed, prefix="diffusion_model.", rank=4):
    """A LoRA file's tensors for every matrix and 2-D convolution in `shapes`."""
    lora = {}
    for key, weight in shapes.items():
        if key.endswith(".weight") and weight.ndim in (2, 4):
            name = prefix + key.removesuffix(".weight")
            lora[f"{name}.lora_up.weight"] = (
                seeded(f"{seed}up{key}", (len(weight), rank, 1, 1)[: weight.ndim]) / 4
            )
            lora[f"{name}.lora_down.weight"] = seeded(f"{seed}down{key}", (rank, *weight.shape[1:]))
            lora[f"{name}.alpha"] = torch.tensor(rank / 2)
    return lora


def with_lora(patcher, name, strength=1):
    lora = lora_for(weights_of(name), 1)
    return comfy.sd.load_lora_for_models(patcher, None, lora, strength, 0)[0]
