"""Tells a caller how much of a long job is done."""

from __future__ import annotations

from collections.abc import Callable

# Is given the share of the work that is done, often. It may raise, to cancel.
Progress = Callable[[float], None]

# Is called between the steps of a long computation, a few seconds apart at most. It may raise too.
Tick = Callable[[], None]


def no_progress(share: float) -> None:
    pass


def no_tick() -> None:
    pass


def counting(progress: Progress, total: int) -> Callable[[int], None]:
    """Return a function that adds up amounts of work, and reports their share of `total`."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(done / max(total, 1))

    return advance


def part_of(progress: Progress, start: float, share: float) -> Progress:
    """Return the progress of one part of the work, which begins at `start`."""
    return lambda done: progress(start + share * done)
