"""ggml's block formats, and how packed rows are dequantized and multiplied."""
