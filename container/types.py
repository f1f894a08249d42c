"""ggml's tensor types: those that gguf-py lists, and those that are newer than its last release."""

from __future__ import annotations

from enum import IntEnum

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


class NewerType(IntEnum):
    # Upstream and a popular fork give 43 different meanings, so that one stays unknown.
    Q2_0 = 42


QuantType = GGMLQuantizationType | NewerType

# For each type, the weights in a block and the bytes in a block.
BLOCK_SIZES: dict[int, tuple[int, int]] = {NewerType.Q2_0: (64, 18)}
BLOCK_SIZES.update(GGML_QUANT_SIZES.items())


def quant_type(number: int) -> QuantType:
    return GGMLQuantizationType(number) if number in GGML_QUANT_SIZES else NewerType(number)
