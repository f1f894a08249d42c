"""Save as GGUF: from a MODEL or a CLIP of the graph to files.

`merged.py` gives the weights with their patches merged in, with `bypass.py` for bypass LoRAs and
`source_files.py` for what a loader dropped. `unsaved.py` finds what no file can hold, and
`save_files.py` writes the rest.
"""
