"""Builds ComfyUI's diffusion models from GGUF files, and checks them.

`unet_loader.py` loads one, and `missing_keys.py` checks that each layer got its weight.
`wrong_encoder.py` explains a sampler's failure on conditioning from the wrong text encoder.
"""
