"""Every model in `comfy.supported_models` at its published size, on the meta device.

The sizes are those that ComfyUI's detection fixes or that its classes default to. Where it reads
them from the weights, they are those of a published model.
"""

import collections

import comfy.model_base
import comfy.ops
import comfy.supported_models
import pytest
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

_UNET = dict(image_size=32, in_channels=4, out_channels=4, use_spatial_transformer=True)
_UNET |= dict(legacy=False, num_res_blocks=[2] * 4, channel_mult=[1, 2, 4, 4])
_UNET |= dict(transformer_depth=[1] * 6 + [0] * 2, transformer_depth_output=[1] * 9 + [0] * 3)
_UNET |= dict(transformer_depth_middle=1)


def _unet(listed):
    """SDXL and its distillations are listed by the depths of their way down."""
    sizes = _UNET | ({"num_classes": "sequential"} if listed.get("adm_in_channels") else {})
    if listed.get("use_temporal_attention"):
        sizes |= dict(
            extra_ff_mix_layer=True, use_spatial_context=True, video_kernel_size=[3, 1, 1]
        )
        sizes |= dict(merge_strategy="learned_with_images", merge_factor=0.0)
    if listed["model_channels"] == 256:  # The upscaler.
        sizes |= dict(channel_mult=[1, 2, 2, 4])
    if listed.get("context_dim") in (1280, 2048):
        depths = listed["transformer_depth"]
        blocks = 1 if len(depths) == 3 else 2
        levels = depths[::blocks]
        sizes |= dict(
            num_res_blocks=[blocks] * len(levels), channel_mult=[1, 2, 4, 4][: len(levels)]
        )
        sizes["transformer_depth_output"] = [n for n in levels for _ in range(blocks + 1)]
        sizes["transformer_depth_middle"] = max(depths) if max(depths) in (4, 10) else -1
    return {"context_dim": 1024, "use_linear_in_transformer": True} | sizes


_FLUX = dict(in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=4096, patch_size=2)
_FLUX |= dict(hidden_size=3072, mlp_ratio=4.0, num_heads=24, depth=19, depth_single_blocks=38)
_FLUX |= dict(axes_dim=[16, 56, 56], theta=10000, qkv_bias=True)
_CHROMA = _FLUX | dict(in_channels=64, out_channels=64, in_dim=64, out_dim=3072, hidden_dim=5120)
_CHROMA |= dict(n_layers=5, vec_in_dim=None, txt_ids_dims=[])
_RADIANCE = dict(in_channels=3, out_channels=3, patch_size=16, nerf_hidden_size=64, nerf_depth=4)
_RADIANCE |= dict(nerf_mlp_ratio=4, nerf_max_freqs=8, nerf_tile_size=512, use_x0=False)
_RADIANCE |= dict(nerf_final_head_type="conv", nerf_embedder_dtype=torch.float32)
_RADIANCE |= dict(use_sequential_txt_ids=False)
_FLUX2 = dict(in_channels=128, out_channels=128, vec_in_dim=None, context_in_dim=15360, depth=8)
_FLUX2 |= dict(hidden_size=6144, mlp_ratio=3.0, num_heads=48, depth_single_blocks=48, patch_size=1)
_FLUX2 |= dict(axes_dim=[32] * 4, global_modulation=True, mlp_silu_act=True, qkv_bias=False)
_FLUX2 |= dict(ops_bias=False, guidance_embed=True, txt_ids_dims=[3])
_HUNYUAN = _FLUX | dict(patch_size=[1, 2, 2], depth=20, depth_single_blocks=40, guidance_embed=True)
_HUNYUAN |= dict(byt5=False, meanflow=False, use_cond_type_embedding=False, vision_in_dim=None)
_HUNYUAN |= dict(meanflow_sum=False)
_HUNYUAN_15 = dict(hidden_size=2048, num_heads=16, depth=54, depth_single_blocks=0, byt5=True)
_HUNYUAN_15 |= dict(context_in_dim=3584, vec_in_dim=None, patch_size=[1, 1, 1])
_COSMOS = dict(max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16)
_COSMOS |= dict(patch_spatial=2, patch_temporal=1, pos_emb_cls="rope3d", use_adaln_lora=True)
_COSMOS_2 = _COSMOS | dict(model_channels=2048, num_blocks=28, num_heads=16)
_LUMINA = dict(in_channels=16, qk_norm=True, dim=2304, cap_feat_dim=2304, n_layers=26, n_heads=24)
_LUMINA |= dict(n_kv_heads=8, axes_dims=[32, 32, 32], ffn_dim_multiplier=4.0)
_Z_IMAGE = _LUMINA | dict(dim=3840, cap_feat_dim=2560, n_layers=30, n_heads=30, n_kv_heads=30)
_Z_IMAGE |= dict(axes_dims=[32, 48, 48], ffn_dim_multiplier=8 / 3, z_image_modulation=True)
_Z_IMAGE |= dict(pad_tokens_multiple=32)
_SD3 = dict(input_size=None, in_channels=16, patch_size=2, depth=38, adm_in_channels=2048)
_SD3 |= dict(num_patches=192**2, pos_embed_max_size=192, qk_norm="rms")
_CONTEXT = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 2432}}
_MOCHI = dict(depth=48, num_heads=24, hidden_size_x=3072, hidden_size_y=1536, in_channels=12)
_MOCHI |= dict(qk_norm=True, qkv_bias=False, use_t5=True, t5_feat_dim=4096, learn_sigma=False)
_MOCHI |= dict(mlp_ratio_x=4.0, mlp_ratio_y=4.0)
_HIDREAM = dict(patch_size=2, in_channels=16, caption_channels=[4096, 4096], llama_layers=[0] * 48)
_ACE = dict(attention_head_dim=128, in_channels=8, inner_dim=2560, mlp_ratio=2.5, num_layers=24)
_ACE |= dict(num_attention_heads=20, ssl_encoder_depths=[8, 8], lyric_hidden_size=1024)
_OMNIGEN = dict(hidden_size=2520, num_attention_heads=21, num_kv_heads=7, num_layers=32)
_OMNIGEN |= dict(axes_dim_rope=[40] * 3, text_feat_dim=2048)
_KANDINSKY = dict(model_dim=1792, axes_dims=(16, 24, 24))
_DEPTH = dict(backbone_name="vitl", head_dim_in=1024, head_features=256, head_type="dpt")
_DEPTH |= dict(head_out_channels=[256, 512, 1024, 1024], out_layers=[4, 11, 17, 23])
_HUNYUAN_3D = dict(in_channels=64, context_in_dim=1536, hidden_size=1024, num_heads=16, depth=16)

# By a class's name, or else by its `image_model` or `audio_model`. Any other has its defaults.
_SIZES = {
    "SD3": _SD3 | dict(context_embedder_config=_CONTEXT),
    "AuraFlow": dict(n_layers=36, n_double_layers=4, max_seq=9216),
    "StableAudio3": dict(global_cond_type="adaLN", global_cond_dim=768),
    "HunyuanVideo15": _HUNYUAN | _HUNYUAN_15,
    "HunyuanVideo15_SR_Distilled": _HUNYUAN | _HUNYUAN_15,
    "Kandinsky5Image": dict(
        axes_dims=(32, 48, 48), time_dim=512, ff_dim=10240, num_visual_blocks=50
    ),
    "ZImage": _Z_IMAGE,
    "WAN22_T2V": dict(dim=3072, ffn_dim=14336, num_heads=24, num_layers=30, in_dim=48),
    "WAN21_Vace": dict(dim=1536, ffn_dim=8960, num_heads=12, num_layers=30)
    | dict(vace_layers=15, vace_in_dim=96),
    "pixart_alpha": dict(micro_condition=True),
    "pixart_sigma": dict(micro_condition=False),
    "hydit": dict(depth=40, hidden_size=1408, mlp_ratio=4.3637),
    "hydit1": dict(
        depth=40, hidden_size=1408, mlp_ratio=4.3637, size_cond=True, use_style_cond=True
    ),
    "flux": _FLUX | dict(txt_ids_dims=[]),
    "flux2": _FLUX | _FLUX2,
    "chroma": _CHROMA,
    "chroma_radiance": _CHROMA | _RADIANCE,
    "mochi_preview": _MOCHI,
    "ltxav": dict(num_layers=48, attention_head_dim=128, cross_attention_dim=4096),
    "hunyuan_video": _HUNYUAN,
    "cosmos": _COSMOS | dict(model_channels=4096, num_blocks=28, num_heads=32),
    "cosmos_predict2": _COSMOS_2,
    "anima": _COSMOS_2,
    "lumina2": _LUMINA,
    "zimage_pixel": _Z_IMAGE | dict(in_channels=3, patch_size=32, decoder_in_channels=3072),
    "wan2.1": dict(dim=5120, ffn_dim=13824, num_heads=40, num_layers=40),
    "hunyuan3d2": _HUNYUAN_3D | dict(depth_single_blocks=32),
    "hidream": _HIDREAM,
    "seedvr2": dict(vid_dim=2560, heads=20, num_layers=32, mlp_type="swiglu", norm_eps=1e-5),
    "ace": _ACE,
    "omnigen2": _OMNIGEN,
    "kandinsky5": _KANDINSKY,
    "trellis2": dict(resolution=64, init_txt_model=True),
    "DepthAnything3": _DEPTH,
    "cogvideox": dict(num_attention_heads=48, num_layers=42),
}

MODELS = {listing.__name__: listing for listing in comfy.supported_models.models}
# As they are before a test lists a small model in their place.
_LISTED = {name: (each.unet_config, each.unet_extra_config) for name, each in MODELS.items()}


class _Built(Exception):
    """Leaves a model's constructor with its network. What follows there needs real weights."""


def network_of(name, monkeypatch):
    listed, extra = _LISTED[name]
    monkeypatch.setattr(MODELS[name], "unet_config", listed)
    monkeypatch.setattr(MODELS[name], "unet_extra_config", extra)
    kind = listed.get("image_model") or listed.get("audio_model")
    sizes = _unet(listed) if "model_channels" in listed else _SIZES.get(name, _SIZES.get(kind, {}))
    options = dict(device="meta", dtype=torch.bfloat16, operations=comfy.ops.manual_cast)

    def build(model, config, kind=None, device=None, unet_model=UNetModel, **others):
        raise _Built(unet_model(**config.unet_config | options))

    monkeypatch.setattr(comfy.model_base.BaseModel, "__init__", build)
    with monkeypatch.context() as patch, pytest.raises(_Built) as built:
        if name == "ACEStep15":  # It reads a number out of a small tensor of its own.
            patch.setattr(torch.Tensor, "item", lambda tensor: 1)
        MODELS[name](sizes | listed).get_model(collections.defaultdict(lambda: None))
    return built.value.args[0]
