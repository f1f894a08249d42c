"""Text encoding without ComfyUI: a GGUF file as a transformers model."""
