"""Makes GGUF files, turns them back into safetensors, and measures what a quant costs.

`sources.py` opens anything as a `Model`, `mixes.py` gives each tensor a type, and `write.py`
streams it to a file.
"""
