"""Save as GGUF: from a MODEL or a CLIP of the graph to files."""
