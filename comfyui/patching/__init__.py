"""How a LoRA, a hook or another patch reaches a packed weight, in each memory mode."""
