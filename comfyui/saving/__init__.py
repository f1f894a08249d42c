"""Save as GGUF: from a MODEL or a CLIP of the graph to files.

`merged.py` gives the weights with their patches merged in, and `save_files.py` writes them.
"""
