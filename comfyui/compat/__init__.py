"""Stands in for ComfyUI-GGUF, and gives other packs what they expect of it."""
