"""Finds a diffusion model among tensor names, as `comfy.model_detection` would, without ComfyUI."""

from __future__ import annotations

from collections.abc import Collection, Iterable

# How some of each model's names begin. The first are those that ComfyUI 0.33 goes by. The last is
# mostly the output layer, which a ControlNet lacks.
_COMFYUI_NAMES = {
    "ACE-Step": ("genre_embedder.weight", "final_layer."),
    "ACE-Step 1.5": ("encoder.lyric_encoder.layers.0.input_layernorm.weight", "decoder.layers."),
    "AuraFlow": ("double_layers.0.attn.w1q.weight", "final_linear."),
    "Boogu": ("double_stream_layers.0.img_instruct_attn.processor.img_to_q.weight", "norm_out."),
    "Chroma": ("distilled_guidance_layer.", "double_blocks.0.img_attn.norm.key_norm."),
    "CogVideoX": ("blocks.0.norm1.linear.weight", "proj_out."),
    "Cosmos": ("blocks.block0.blocks.0.block.attn.to_q.0.weight", "final_layer."),
    "Cosmos Predict2": ("blocks.0.mlp.layer1.weight", "final_layer."),
    "Depth Anything 3": ("backbone.embeddings.patch_embeddings.projection.weight", "head.scratch."),
    "ERNIE-Image": ("layers.0.mlp.linear_fc2.weight", "final_linear."),
    "Flux": ("double_blocks.0.img_attn.norm.key_norm.", "img_in.weight", "final_layer."),
    "HiDream": ("caption_projection.0.linear.weight", "final_layer."),
    "HiDream-O1": ("t_embedder1.mlp.0.weight", "x_embedder.proj1.weight"),
    "Hunyuan3D": ("latent_in.weight", "final_layer."),
    "Hunyuan3D 2.1": ("blocks.0.attn1.k_norm.weight", "t_embedder.mlp.2.weight", "final_layer."),
    "HunyuanDiT": ("mlp_t5.0.weight", "final_layer."),
    "HunyuanVideo": ("txt_in.individual_token_refiner.blocks.0.norm1.weight", "final_layer."),
    "Ideogram 4": ("embed_image_indicator.weight", "final_layer."),
    "JoyImage": ("double_blocks.0.attn.img_attn_qkv.weight", "condition_embedder.", "proj_out."),
    "Kandinsky 5": ("visual_transformer_blocks.0.cross_attention.key_norm.weight", "out_layer."),
    "Krea 2": ("txtfusion.projector.weight", "last."),
    "Lens": ("transformer_blocks.0.img_mlp.w1.weight", "proj_out."),
    "LTX-Video": ("adaln_single.emb.timestep_embedder.linear_1.bias", "patchify_proj."),
    "Lumina 2": ("noise_refiner.0.attention.k_norm.weight", "cap_embedder.1.weight"),
    "MiniMax H3": ("video_patch_proj.weight", "audio_patch_proj.weight", "final_layer."),
    "MiniMax Music 3": ("cond_layer_logits", "latent_conditioners.0.", "diffusion_transformer."),
    "Mochi": ("t5_yproj.weight", "final_layer."),
    "OmniGen2": ("time_caption_embed.timestep_embedder.linear_1.bias", "ref_image_refiner."),
    "PiD": ("lq_proj.latent_proj.0.weight",),
    "PixArt": ("t_block.1.weight", "final_layer."),
    "PixelDiT": ("core.pixel_embedder.proj.weight",),
    "Qwen-Image": ("txt_norm.weight", "transformer_blocks.0.img_mod.", "proj_out."),
    "RT-DETR": ("encoder.pan_blocks.1.cv4.conv.weight",),
    "SAM 3": ("detector.transformer.decoder.query_embed.weight",),
    "SD3": ("joint_blocks.0.context_block.attn.qkv.weight", "final_layer."),
    "SeedVR2": ("vid_out.proj.", "blocks.31.mlp."),
    "Stable Audio": ("transformer.rotary_pos_emb.inv_freq", "postprocess_conv."),
    "Stable Cascade": ("clf.1.weight", "down_blocks."),
    "Trellis 2": ("img2shape.t_embedder.mlp.0.weight",),
    "Trellis 2 for textures": ("shape2txt.t_embedder.mlp.0.weight",),
    "TripoSplat": ("cam_out_layer.weight", "repo_layers.0.final_map.weight"),
    "UNet": ("input_blocks.0.0.weight", "output_blocks."),
    "Wan": ("head.modulation",),
}

# ComfyUI converts these as it loads them.
_DIFFUSERS_NAMES = {
    "AuraFlow": ("joint_transformer_blocks.0.attn.add_k_proj.weight", "proj_out."),
    "PixArt": ("adaln_single.emb.timestep_embedder.linear_1.bias", "pos_embed.proj.", "proj_out."),
    "SD3": ("transformer_blocks.0.attn.add_q_proj.weight", "pos_embed.proj.weight", "proj_out."),
    "UNet": ("time_embedding.linear_1.weight", "conv_in.", "up_blocks.0.resnets.0.conv1."),
}


def prefixes_before(names: Collection[str], markers: tuple[str, ...]) -> set[str]:
    """Return each prefix, which may be empty, under which some name begins with each marker."""
    first = markers[0]
    candidates = {
        name[: f".{name}".index(f".{first}")] for name in names if f".{first}" in f".{name}"
    }
    return {
        prefix
        for prefix in candidates
        if all(any(name.startswith(prefix + marker) for name in names) for marker in markers)
    }


def first_prefix_with(
    names: Collection[str], prefixes: Iterable[str], models: Iterable[tuple[str, ...]]
) -> str | None:
    """Return the first of these prefixes under which the names have all of one model's markers."""
    found = {prefix for markers in models for prefix in prefixes_before(names, markers)}
    return next((prefix for prefix in prefixes if prefix in found), None)


def diffusion_prefixes(names: Collection[str]) -> set[str]:
    """Return the prefix of each diffusion model that ComfyUI would detect among these names."""
    tables = (*_COMFYUI_NAMES.values(), *_DIFFUSERS_NAMES.values())
    return {prefix for markers in tables for prefix in prefixes_before(names, markers)}
