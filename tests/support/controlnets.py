"""Small ControlNets of each kind that ComfyUI detects, and a sampler step that runs one."""

import functools

import comfy.cldm.cldm
import comfy.cldm.dit_embedder
import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.ldm.qwen_image.controlnet
import comfy.sample
import comfy.t2i_adapter.adapter
import comfy.utils
import diffusers
import torch

from .architectures import ARCHITECTURES
from .diffusion import BUILD, CONTEXT, FLUX, LATENTS, SDXL, stock_model, weights_of
from .originals import seeded
from .vaes import stock_vae, vae_weights
from .versions import comfyui_lacks


def _unet():
    config = {key: value for key, value in SDXL.items() if key != "out_channels"}
    return comfy.cldm.cldm.ControlNet(hint_channels=3, **config, **BUILD).state_dict()


def _control_lora():
    """The diffusion model's weights, with a change of low rank to each matrix."""
    declared, base = {}, weights_of("sdxl")
    for key, weight in _unet().items():
        if key in base and weight.ndim == 2:
            layer = key.removesuffix("weight")
            declared[layer + "up"] = torch.empty(len(weight), 32)
            declared[layer + "down"] = torch.empty(32, weight.shape[1])
        elif key not in base:
            declared[key] = weight
    return declared | {"lora_controlnet": torch.empty(0)}


def _xlabs():
    declared = comfy.ldm.flux.controlnet.ControlNetFlux(
        **FLUX | {"depth_single_blocks": 0}, **BUILD
    )
    return {k.replace("_norm.weight", "_norm.scale"): w for k, w in declared.state_dict().items()}


def flux_instantx(context=64):
    sizes = dict(num_layers=1, num_single_layers=1, num_attention_heads=2)
    return diffusers.FluxControlNetModel(joint_attention_dim=context, **sizes).state_dict()


def _sd3():
    sizes = dict(num_layers=2, num_attention_heads=2, joint_attention_dim=64, pos_embed_max_size=6)
    sizes |= dict(caption_projection_dim=128, pooled_projection_dim=2048)
    return diffusers.SD3ControlNetModel(**sizes).state_dict()


def _sd35():
    """Stability's has some of diffusers' names, and lacks what the diffusion model gives it."""
    model = comfy.cldm.dit_embedder.ControlNetEmbedder(
        None, 2, 16, 64, 2, 2048, 1, main_model_double=2, double_y_emb=True, **BUILD
    )
    renamed = {names[0]: names[1] for names in comfy.utils.MMDIT_MAP_BASIC}
    declared = model.state_dict().items()
    return {renamed.get(key, key): w for key, w in declared if not key.startswith("orig_y_")}


def _qwen_instantx():
    sizes = dict(num_layers=1, num_attention_heads=1, joint_attention_dim=64)
    return diffusers.QwenImageControlNetModel(**sizes).state_dict()


def _qwen_fun():
    if not hasattr(comfy.ldm.qwen_image.controlnet, "QwenImageFunControlNetModel"):
        comfyui_lacks("Qwen-Image Fun")
    sizes = dict(control_in_features=132, inner_dim=128, num_attention_heads=1)
    return comfy.ldm.qwen_image.controlnet.QwenImageFunControlNetModel(
        **sizes, **BUILD
    ).state_dict()


def _t2i_adapter():
    sizes = dict(channels=[128, 256, 512, 512], nums_rb=2, ksize=1, sk=True, use_conv=False)
    return comfy.t2i_adapter.adapter.Adapter(cin=768, xl=True, **sizes).state_dict()


# Each with its diffusion model, and the VAE that it needs.
KINDS = {
    "unet": (_unet, "sdxl", None),
    "control-lora": (_control_lora, "sdxl", None),
    "t2i-adapter": (_t2i_adapter, "sdxl", None),
    "flux-xlabs": (_xlabs, "flux", None),
    "flux-instantx": (flux_instantx, "flux", "taef1"),
    "sd3": (_sd3, "sd3.5", "taef1"),
    "sd3.5": (_sd35, "sd3.5", "taef1"),
    "qwen-instantx": (_qwen_instantx, "qwen-image", "wan"),
    "qwen-fun": (_qwen_fun, "qwen-image", "wan"),
}


@functools.cache
def controlnet_weights(kind):
    return {key: seeded("control " + key, tuple(w.shape)) for key, w in KINDS[kind][0]().items()}


def stock_controlnet(weights, **options):
    copies = {key: weight.clone() for key, weight in weights.items()}
    return comfy.controlnet.load_controlnet_state_dict(copies, model_options=options)


class Controlled:
    """The diffusion model of a kind of ControlNet, in stock ComfyUI."""

    def __init__(self, kind, monkeypatch):
        _, name, vae = KINDS[kind]
        self.vae_weights = vae and vae_weights(vae)
        if model := ARCHITECTURES.get(name):
            self.weights = model.weights(monkeypatch)
            self.latent, self.context, self.pooled = model.latent, model.context, model.pooled
        else:
            self.weights, self.pooled = weights_of(name), 1280 if name == "sdxl" else 768
            self.latent, self.context = LATENTS[name], CONTEXT[name]
        self.load()

    def load(self):
        self.model = stock_model(self.weights)
        self.vae = self.vae_weights and stock_vae(self.vae_weights)

    def sample(self, control):
        extras = {"pooled_output": torch.ones(1, self.pooled)}
        if control:
            hint = seeded("hint", (1, 3, 64, 64)).mul(100).sigmoid()
            extras["control"] = control.copy().set_cond_hint(hint, 0.8, vae=self.vae)
        prompt = [[seeded("prompt", (1, 5, self.context)) * 20, extras]]
        noise = seeded("noise", self.latent) * 3
        return comfy.sample.sample(
            self.model,
            noise,
            2,
            1.0,
            "euler",
            "simple",
            prompt,
            prompt,
            noise * 0,
            disable_pbar=True,
        )
