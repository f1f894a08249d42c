"""A GGUF text encoder as a transformers model, which `encode`, calibration and `compare` share."""
