"""Builds ComfyUI's diffusion models from GGUF files, and checks them."""
