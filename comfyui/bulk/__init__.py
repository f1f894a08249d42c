"""`encode --type`: ComfyUI's own encoders, run in batches with no server.

`library.py` starts ComfyUI, `encoder.py` is the encoder that the bulk job calls, and `batches.py`
runs several prompts through the transformer at once.
"""
