"""Damage inside a file of the right length. Nothing here imports torch.

Downloaders create a file at its full size and fill it in any order, so an unfinished one has holes
of zeros. GGUF has no checksum. What can be found is what no real model has.
"""
