"""Everything that imports ComfyUI, apart from the node classes."""
