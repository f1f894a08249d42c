"""Everything that imports ComfyUI, apart from the node classes.

`layers.py` has the layers from which ComfyUI builds a model with packed weights. `text_encoders/`
and `diffusion/` load a file into them, and `patching/` applies LoRAs to them. `host.py` lists
what all this relies on in ComfyUI.
"""
