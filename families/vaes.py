"""How reports name the VAEs that several diffusion models share."""

FLUX_VAE = "Flux.1's (ae.safetensors)"
FLUX2_VAE = "Flux.2's (flux2-vae.safetensors)"
WAN_VAE = "Wan 2.1's (wan_2.1_vae.safetensors)"
QWEN_VAE = "Qwen-Image's (qwen_image_vae.safetensors)"
NO_VAE = "none: choose pixel_space in Load VAE"
