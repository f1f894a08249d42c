"""What the text encoder's loader and the diffusion model's loader share.

That is the record of missing and unexpected keys, stubs for absent modules, the choice of a
patcher, and how a load reports its progress and its errors.
"""
