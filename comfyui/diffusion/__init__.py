"""Builds ComfyUI's diffusion models, VAEs and ControlNets from GGUF files, and checks them.

Each has a loader, and `missing_keys.py` checks that each of its layers got a weight.
`diffusers_names.py` keeps the weights packed that ComfyUI would fuse. `wrong_encoder.py` explains
a sampler's failure on conditioning from the wrong text encoder.
"""
