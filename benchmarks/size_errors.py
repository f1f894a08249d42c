"""Sets `--size` against the best named mix that fits, for the benchmarks that measure errors."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from common import table

# At a named mix's own size, `--size` has no byte more than it.
AT_THE_SIZE_OF = ("Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K")
HALFWAY_BETWEEN = (("Q8_0", "Q6_K"), ("Q5_K_S", "Q4_K_M"), ("IQ4_XS", "Q3_K_M"))


def sizes_to_try(file_of: Callable[[str], Path]) -> dict[str, int]:
    def size(mix: str) -> int:
        return os.path.getsize(file_of(mix))

    sizes = {f"That of {mix}": size(mix) for mix in AT_THE_SIZE_OF}
    sizes |= {f"Between {a} and {b}": (size(a) + size(b)) // 2 for a, b in HALFWAY_BETWEEN}
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def table_of_sizes(
    title: str, file_of: Callable[[str | int], Path], error_of: Callable[[str | int], float]
) -> None:
    """Print the table. The two functions take a mix's name or a size in bytes."""
    from lazygguf.quantize.types.mixes import BY_QUALITY

    def rows() -> Iterator[list[object]]:
        for name, size in sizes_to_try(file_of).items():
            best = min((m for m in BY_QUALITY if os.path.getsize(file_of(m)) <= size), key=error_of)
            assert os.path.getsize(file_of(size)) <= size
            less = f"{1 - error_of(size) / error_of(best):.1%}"
            yield [name, size / 1e6, best, error_of(best), error_of(size), less]

    table(title, ["Size", "MB", "Best named mix", "Its error", "--size", "Less error"], rows())
