"""Says when torch's matmul takes over from the llvm backend's.

The two round differently, so a rule decides and no timing: a seed gives the same bits every day.
"""

from __future__ import annotations

import os
import platform

# `llvm` or `torch` in this environment variable makes the choice for large layers.
CHOICE = "LAZYGGUF_CPU_MATMUL"

# With fewer tokens, torch would spend its time on reading the dequantized weights back. A layer of
# fewer weights takes little time either way.
FEWEST_TOKENS, FEWEST_WEIGHTS = 32, 1 << 22

# Apple's processors have a matrix unit, which torch reaches through Accelerate and our code cannot.
_HAS_MATRIX_UNIT = (platform.system(), platform.machine()) == ("Darwin", "arm64")


def is_for_torch(tokens: int, weights: int) -> bool:
    if tokens < FEWEST_TOKENS or weights < FEWEST_WEIGHTS:
        return False
    chosen = os.environ.get(CHOICE)
    return chosen == "torch" or (chosen != "llvm" and _HAS_MATRIX_UNIT)
