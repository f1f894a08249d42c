"""ggml's block formats, and how packed rows are decoded and multiplied."""
