"""What the text encoder's loader and the diffusion model's loader share."""
