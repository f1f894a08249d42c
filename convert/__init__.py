"""Between the weights that llama.cpp stores and those of the original model.

Families list the objects in `steps.py`, `vision_steps.py` and `fixups.py`, and `inspect` reads the
families without loading torch. So those three modules import no torch, and do their work through
the `StoredWeights` that they are given.
"""
