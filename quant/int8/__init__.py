"""Multiplying packed weights in 8-bit integers, for the models whose user has chosen that.

`layers.py` marks a model's weights, and `selection.py` finds a `Product` for them: `kitchen.py` on
a GPU, and `cpu.py` on a CPU.
"""
