"""From values to packed blocks: the scale search, the packing and GPTQ."""
