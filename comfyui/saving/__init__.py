"""Save as GGUF: from a MODEL or a CLIP of the graph to files.

`merged.py` and `bypass.py` give the weights with their patches merged in, and `unsaved.py` finds
what no file can hold. `diffusion_model.py` and `encoders.py` make models of them, with what
`source_files.py` still knows, and `save_files.py` writes those.
"""
