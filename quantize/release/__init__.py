"""Makes a release: several quants of one model in a folder, with checksums and a model card.

`job.py` does the work, `record.py` remembers what is done, `pieces.py` keeps the calibrated tensors
until their files are written, `measuring.py` measures each file, and `card.py` describes them.
"""
