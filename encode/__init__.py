"""The job behind `lazygguf encode`: its prompts, its encoder and its outputs."""
