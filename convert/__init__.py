"""Between the weights that llama.cpp stores and those of the original model."""
