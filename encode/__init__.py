"""The job behind `lazygguf encode`: its prompts, its encoder and its two writers."""
