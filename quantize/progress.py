"""Tells a caller how much of a long job is done."""

from __future__ import annotations

from collections.abc import Callable

# Is given the share of the work that is done, often. It may raise, to cancel.
Progress = Callable[[float], None]


def no_progress(share: float) -> None:
    pass


def counting(progress: Progress, total: int) -> Callable[[int], None]:
    """Return a function that adds up amounts of work, and reports their share of `total`."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(done / max(total, 1))

    return advance
