"""`encode --comfyui`: ComfyUI's own encoders, run in batches with no server."""
