"""More of ComfyUI's diffusion models, at small sizes, and as ggml's writers store them."""

import importlib
from dataclasses import dataclass, field

import comfy.model_management
import comfy.sample
import comfy.supported_models
import torch
from gguf import GGMLQuantizationType as Type

from .diffusion import BUILD, FLUX, SDXL
from .files import Model
from .originals import seeded
from .versions import comfyui_lacks


@dataclass
class Architecture:
    """detected: the class in `comfy.supported_models`.
    fixed: sizes that detection takes for granted. They are forced on the model's class.
    read: what detection must read from the weights.
    listed: changes to the sizes by which `comfy.supported_models` lists the model.
    only_detected: the shapes of tensors that published files have, and only detection reads.
    """

    detected: str
    module: str
    latent: tuple
    context: int
    fixed: dict
    read: dict = field(default_factory=dict)
    listed: dict = field(default_factory=dict)
    only_detected: dict = field(default_factory=dict)
    pooled: int = 768

    def weights(self, monkeypatch):
        path, _, name = f"comfy.ldm.{self.module}".rpartition(".")
        if not hasattr(comfy.supported_models, self.detected):
            comfyui_lacks(self.detected)
        listing = getattr(comfy.supported_models, self.detected)
        monkeypatch.setattr(listing, "unet_config", listing.unet_config | self.listed)
        model_class = getattr(importlib.import_module(path), name)
        build = model_class.__init__

        def with_small_sizes(model, **options):
            build(model, **options | self.fixed)

        monkeypatch.setattr(model_class, "__init__", with_small_sizes)
        declared = model_class(**self.read, **BUILD).state_dict()
        shapes = {key: tuple(value.shape) for key, value in declared.items()} | self.only_detected
        return {key: seeded(key, shape) for key, shape in shapes.items()}

    def sample(self, patcher):
        """One step of ComfyUI's sampler."""
        noise = seeded("noise", self.latent) * 3
        extras = {"pooled_output": torch.ones(1, self.pooled), "guidance": 3.0}
        if self.detected == "LTXV":
            extras["attention_mask"] = torch.ones(1, 5)
        prompt = [[seeded("prompt", (1, 5, self.context)) * 20, extras]]
        latent = torch.zeros_like(noise)
        return comfy.sample.sample(
            patcher, noise, 1, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True
        )


IMAGE, VIDEO = (1, 16, 8, 8), (1, 16, 1, 8, 8)
_WAN = dict(dim=128, ffn_dim=256, num_heads=1, num_layers=2)
_NEXT_DIT = dict(n_heads=3, n_kv_heads=3, axes_dims=[8, 12, 12], multiple_of=32, n_refiner_layers=1)
_NEXT_DIT_READ = dict(n_layers=2, cap_feat_dim=32, in_channels=16, qk_norm=True)
_LTX = dict(num_attention_heads=32, caption_channels=64)
_LTX_READ = dict(num_layers=1, attention_head_dim=6, cross_attention_dim=192)
LTX2 = _LTX | dict(
    audio_attention_head_dim=4,
    audio_cross_attention_dim=128,
    connector_num_attention_heads=2,
    connector_attention_head_dim=32,
)
_UNET = SDXL | dict(adm_in_channels=None, num_classes=None, context_dim=768)

ARCHITECTURES = {
    "sd1.5": Architecture(
        "SD15",
        "modules.diffusionmodules.openaimodel.UNetModel",
        (1, 4, 8, 8),
        768,
        {},
        _UNET | dict(use_linear_in_transformer=False),
        listed=dict(model_channels=64),
    ),
    "sd3.5": Architecture(
        "SD3",
        "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",
        IMAGE,
        64,
        {},
        dict(
            input_size=None,
            in_channels=16,
            depth=2,
            adm_in_channels=2048,
            context_embedder_config={
                "target": "torch.nn.Linear",
                "params": {"in_features": 64, "out_features": 128},
            },
            num_patches=36,
            pos_embed_max_size=6,
            qk_norm="rms",
            x_block_self_attn_layers=[0],
        ),
        pooled=2048,
    ),
    "pixart": Architecture(
        "PixArtSigma",
        "pixart.pixartms.PixArtMS",
        (1, 4, 40, 40),
        64,
        dict(hidden_size=64, num_heads=2, caption_channels=64),
        dict(depth=2, micro_condition=False),
        only_detected={"pos_embed": (1, 1024, 64)},
    ),
    "auraflow": Architecture(
        "AuraFlow",
        "aura.mmdit.MMDiT",
        (1, 4, 8, 8),
        2048,
        dict(dim=64, global_conddim=64, n_heads=2),
        dict(n_layers=2, n_double_layers=1, max_seq=36),
    ),
    "chroma": Architecture(
        "Chroma",
        "chroma.model.Chroma",
        IMAGE,
        64,
        dict(hidden_dim=64, out_dim=256, num_heads=2),
        {key: value for key, value in FLUX.items() if key != "guidance_embed"}
        | dict(in_channels=64, out_channels=64, in_dim=64, n_layers=5, vec_in_dim=None),
    ),
    "flux.2": Architecture(
        "Flux2",
        "flux.model.Flux",
        (1, 128, 4, 4),
        64,
        dict(num_heads=2),
        FLUX
        | dict(in_channels=128, out_channels=128, vec_in_dim=None, patch_size=1, mlp_ratio=3.0)
        | dict(axes_dim=[32] * 4, global_modulation=True, mlp_silu_act=True)
        | dict(qkv_bias=False, ops_bias=False),
    ),
    "qwen-image": Architecture(
        "QwenImage",
        "qwen_image.model.QwenImageTransformer2DModel",
        VIDEO,
        64,
        dict(num_attention_heads=1, joint_attention_dim=64),
        dict(num_layers=2),
    ),
    "lumina2": Architecture(
        "Lumina2", "lumina.model.NextDiT", IMAGE, 32, _NEXT_DIT, _NEXT_DIT_READ | dict(dim=96)
    ),
    "z-image": Architecture(
        "ZImage",
        "lumina.model.NextDiT",
        IMAGE,
        32,
        _NEXT_DIT | dict(n_heads=8, n_kv_heads=8, z_image_modulation=True, pad_tokens_multiple=32),
        _NEXT_DIT_READ | dict(dim=256),
        listed=dict(dim=256),
    ),
    "krea2": Architecture(
        "Krea2",
        "krea2.model.SingleStreamDiT",
        VIDEO,
        3 * 128,
        dict(txtheads=1, txtkvheads=1),
        dict(features=256, heads=2, kvheads=1, layers=1, txtdim=128, txtlayers=3),
    ),
    "joyimage": Architecture(
        "JoyImage",
        "joyimage.model.JoyImageTransformer3DModel",
        VIDEO,
        4096,
        {},
        dict(hidden_size=128, num_attention_heads=1, num_layers=1),
    ),
    "hunyuan-video": Architecture(
        "HunyuanVideo",
        "hunyuan_video.model.HunyuanVideo",
        VIDEO,
        64,
        {},
        {key: value for key, value in FLUX.items() if key != "txt_ids_dims"}
        | dict(patch_size=[1, 2, 2], guidance_embed=True, byt5=False, meanflow=False)
        | dict(use_cond_type_embedding=False, vision_in_dim=None, meanflow_sum=False),
    ),
    "wan-vace": Architecture(
        "WAN21_Vace",
        "wan.model.VaceWanModel",
        VIDEO,
        4096,
        {},
        _WAN | dict(vace_layers=1, vace_in_dim=96),
    ),
    "wan-flf2v": Architecture(
        "WAN21_I2V",
        "wan.model.WanModel",
        VIDEO,
        4096,
        {},
        _WAN | dict(model_type="i2v", in_dim=36, flf_pos_embed_token_number=6),
    ),
    "ltx-video": Architecture(
        "LTXV", "lightricks.model.LTXVModel", (1, 128, 2, 4, 4), 64, _LTX, _LTX_READ
    ),
    "ltx-2": Architecture(
        "LTXAV", "lightricks.av_model.LTXAVModel", (1, 128, 2, 4, 4), 128, LTX2, _LTX_READ
    ),
}


def as_ggml_writes(weights, qtype=Type.Q8_0):
    """The file, and the dense weights that it stands for.

    Five axes become four, and leading axes of size 1 are lost.
    """
    model = Model(None)
    for key, weight in weights.items():
        weight = weight.flatten(0, 1) if weight.ndim == 5 else weight
        while weight.ndim > 1 and len(weight) == 1:
            weight = weight[0]
        model.tensors[key] = weight.numpy()
    model.quantized(qtype)
    return model, {key: value.view(weights[key].shape) for key, value in model.dense().items()}
