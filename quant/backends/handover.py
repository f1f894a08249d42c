"""Finds out whether torch's matmul beats the llvm backend's on this machine, by timing both.

torch may have hardware that our code does not use, such as the matrix unit in Apple's processors.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

from torch import Tensor

from ..formats import Format

Matmul = Callable[[Tensor, Tensor, Format], Tensor]

# `llvm` or `torch` in this environment variable makes the choice, and nothing is timed.
CHOICE = "LAZYGGUF_CPU_MATMUL"

# With fewer tokens, torch would spend its time on reading the dequantized weights back.
FEWEST_TOKENS = 32
# A trial uses this many weights of the layer at hand, and at most this many tokens. A smaller layer
# would say little about the others, and takes little time either way.
TRIAL_WEIGHTS, TRIAL_TOKENS = 1 << 22, 512
# The two round differently. So that a machine gives the same bits at each start, noise must not
# decide: torch has to be this many times as fast in every round.
MARGIN, ROUNDS = 1.15, 3

# By the bit length of the number of tokens.
_torch_won: dict[int, bool] = {}


def _seconds(matmul: Matmul, *operands: Tensor | Format) -> float:
    start = time.perf_counter()
    matmul(*operands)  # type: ignore[arg-type]
    return time.perf_counter() - start


def _torch_wins(ours: Matmul, torchs: Matmul, x: Tensor, packed: Tensor, fmt: Format) -> bool:
    operands = (x[:TRIAL_TOKENS], packed[: math.ceil(TRIAL_WEIGHTS / x.shape[1])], fmt)
    # These compile, start threads and read from the disk.
    ours(*operands)
    torchs(*operands)
    rounds = ((_seconds(ours, *operands), _seconds(torchs, *operands)) for _ in range(ROUNDS))
    return all(our_time > MARGIN * torchs_time for our_time, torchs_time in rounds)


def faster(ours: Matmul, torchs: Matmul, x: Tensor, packed: Tensor, fmt: Format) -> Matmul:
    """Choose the matmul for these operands. There is one trial for each doubling of the tokens."""
    tokens, width = x.shape
    if tokens < FEWEST_TOKENS or packed.shape[0] * width < TRIAL_WEIGHTS:
        return ours
    if (chosen := os.environ.get(CHOICE)) in ("llvm", "torch"):
        return torchs if chosen == "torch" else ours
    size = min(tokens, TRIAL_TOKENS).bit_length()
    if size not in _torch_won:
        _torch_won[size] = _torch_wins(ours, torchs, x, packed, fmt)
    return torchs if _torch_won[size] else ours
