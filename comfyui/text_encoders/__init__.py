"""Builds ComfyUI's text encoders from GGUF files, checks them and runs them.

`state_dicts.py` reads the files, and `clip_loader.py` has ComfyUI build its model from them.
`common_fixes.py` and `model_fixes.py` run before and after that build, and `validate.py` refuses
what they have not accounted for. The result is the `CLIP` of `clip.py`, which encodes with the
shortcuts of `skipping/`.
"""
