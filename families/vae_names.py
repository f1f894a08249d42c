"""Finds a VAE among tensor names, as `comfy.sd.VAE` would, without ComfyUI."""

from __future__ import annotations

from collections.abc import Collection

from .diffusion_names import first_prefix_with

# How some of each VAE's names begin. The first is the one that ComfyUI 0.33 goes by.
_NAMES = {
    "ACE-Step": ("vocoder.backbone.channel_layers.0.0.bias", "dcae."),
    "AutoencoderKL": ("decoder.conv_in.weight", "decoder.mid.block_1."),
    "AutoencoderKL in diffusers' format": ("decoder.up_blocks.0.resnets.0.norm1.weight",),
    "CogVideoX": ("decoder.mid_block.resnets.0.norm1.norm_layer.weight",),
    "Cosmos": ("decoder.unpatcher3d.wavelets",),
    "Hunyuan3D": ("geo_decoder.cross_attn_decoder.ln_1.bias",),
    "HunyuanVideo": ("decoder.conv_in.conv.weight", "decoder.mid.block_1."),
    "LTX's audio": ("vocoder.resblocks.0.convs1.0.weight", "audio_vae."),
    "LTX's audio, with its upsampler": ("vocoder.vocoder.resblocks.0.convs1.0.weight",),
    "LTX's diffusion decoder": ("decoder.conv_in_x_t.weight",),
    "LTX-Video": ("decoder.up_blocks.0.res_blocks.0.conv1.conv.weight",),
    "Mage": ("student.dconv_encoder.proj_out.weight",),
    "MiniMax H3": ("decoder.transformer_blocks.0.scale1",),
    "MiniMax H3's audio": ("pre_block.attn.zero_k_bias",),
    "MiniMax Music 3": ("dec_in_proj.weight", "decoder.model.0.weight_g"),
    "MMAudio": ("vocoder.activation_post.downsample.lowpass.filter", "vae."),
    "Mochi": ("decoder.blocks.2.blocks.3.stack.5.weight",),
    "Mochi's decoder": ("blocks.2.blocks.3.stack.5.weight",),
    "Mochi's encoder": ("layers.4.layers.1.attn_block.attn.qkv.weight",),
    "Stable Audio": ("decoder.layers.1.layers.0.beta",),
    "Stable Audio 3": ("decoder.layers.3.transformers.0.pre_norm.alpha",),
    "Stable Cascade's encoder": ("backbone.1.0.block.0.1.num_batches_tracked", "mapper."),
    "Stable Cascade's previewer": ("blocks.11.num_batches_tracked",),
    "Stable Cascade's stage A": ("vquantizer.codebook.weight",),
    "Stable Cascade's stage C": ("encoder.backbone.1.0.block.0.1.num_batches_tracked",),
    "TAEHV": ("decoder.22.bias",),
    "TAESD": ("taesd_decoder.1.weight",),
    "Trellis 2": ("shape_dec.blocks.1.16.to_subdiv.weight",),
    "Trellis 2 for textures": ("txt_dec.blocks.3.4.conv2.weight",),
    "TripoSplat": ("gs.base_offset_scale", "octree.out_proj.weight"),
    "Wan": ("decoder.middle.0.residual.0.gamma",),
}

# Checkpoints have their VAE under one of these, and so has stable-diffusion.cpp's file of a VAE.
_PREFIXES = ("vae.", "first_stage_model.")


def vae_prefix(names: Collection[str]) -> str | None:
    """Return the prefix of the VAE that ComfyUI would detect among these names, if there is one.

    LTX-2's checkpoint has two VAEs, and this is that of the video.
    """
    return first_prefix_with(names, (*_PREFIXES, ""), _NAMES.values())
