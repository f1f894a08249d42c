"""Stands in for ComfyUI-GGUF, and gives other packs what they expect of it.

`as_comfyui_gguf.py` has the names that packs import from it. `other_packs.py` warns of clashes and
serves MultiGPU's CLIP loaders, and `distorch.py` notices MultiGPU's DisTorch.
"""
