"""A small Flux pipeline of diffusers' around a T5, and the picture that it makes."""

import diffusers
import torch
import transformers

from .originals import seeded

PROMPTS = ["a photo of a small red fox on a blue stone, at night", "a cat"]


def flux_pipeline(t5, tokenizer):
    """Its CLIP shares T5's tokenizer."""
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=t5.config.d_model,
        pooled_projection_dim=32,
        axes_dims_rope=[4, 4, 8],
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=[4], latent_channels=1, norm_num_groups=1, shift_factor=0.1
    )
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    sizes |= dict(vocab_size=len(tokenizer), max_position_embeddings=tokenizer.model_max_length)
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, vae, clip, tokenizer, t5, tokenizer, transformer)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def picture(pipeline):
    latents = seeded("latents", (2, 16, 4)) * 8
    sizes = dict(height=8, width=8, num_inference_steps=2, max_sequence_length=32)
    return pipeline(PROMPTS, latents=latents, output_type="pt", **sizes).images.cpu()
