"""Reads a file's tensors as the state dict of the original model."""
