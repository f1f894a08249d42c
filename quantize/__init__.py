"""Makes GGUF files, turns them back into safetensors, and measures what a quant costs.

`sources.py` opens anything as a `Model`, `types/` gives each tensor a type, `planning.py` makes a
header of those, and `write.py` streams the weights into it. `release/` does so for several types.
"""
