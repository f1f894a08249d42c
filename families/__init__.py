"""What a file is: the text-encoder families as data, and the code that reads that data.

Nothing here imports torch, so that `lazygguf inspect` starts at once.
"""

from __future__ import annotations

from .encoders import gemma, gemma4, gpt_oss, llama, qwen, t5
from .schema import Family

# The first match wins, so within an architecture the particular families come first.
FAMILIES: tuple[Family, ...] = tuple(
    family for module in (t5, llama, qwen, gemma, gemma4, gpt_oss) for family in module.FAMILIES
)
