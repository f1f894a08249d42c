"""The implementations of the block formats. `ranking` lists them, and `selection` picks one."""
