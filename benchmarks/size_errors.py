"""Sets `--size` against the best named mix that fits, for the benchmarks that measure errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from common import table

# One mix stands for its own size, at which `--size` has no byte more than it. Two stand for the
# size halfway between theirs.
SIZES = ["Q8_0+Q6_K", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS+Q3_K_M", "Q3_K_M", "Q2_K"]


def table_of_sizes(
    title: str,
    sizes: Sequence[str],
    plan_of: Callable[[str], Any],
    error_of: Callable[[str | int], float],
) -> None:
    """Print the table. `error_of` takes a mix's name, or a size in bytes."""
    from lazygguf.container.writer import planned_size
    from lazygguf.quantize.types.mixes import BY_QUALITY

    nbytes = {mix: planned_size(plan_of(mix).file) for mix in BY_QUALITY}

    def rows() -> Iterator[list[object]]:
        for name in sizes:
            mixes = name.split("+")
            size = sum(nbytes[mix] for mix in mixes) // len(mixes)
            fitting = [mix for mix in BY_QUALITY if nbytes[mix] <= size]
            # Any other is both smaller and usually worse than these.
            best = min(dict.fromkeys([*fitting[:2], max(fitting, key=nbytes.get)]), key=error_of)
            less = f"{1 - error_of(size) / error_of(best):.1%}"
            yield [name, size / 1e6, best, error_of(best), error_of(size), less]

    table(title, ["Size of", "MB", "Best named mix", "Its error", "--size", "Less error"], rows())
