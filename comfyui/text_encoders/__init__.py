"""Builds ComfyUI's text encoders from GGUF files, checks them and runs them."""
