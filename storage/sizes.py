"""Sizes and counts as people read them."""

from __future__ import annotations


def in_thousands(count: int, units: tuple[str, ...]) -> str:
    """Spell a count in the largest unit that fits, each being 1,000 times the one before."""
    power = min((len(str(count)) - 1) // 3, len(units) - 1)
    decimals = 2 if power else 0
    return f"{count / 1000**power:.{decimals}f} {units[power]}".strip()


def size_text(count: int) -> str:
    return in_thousands(count, ("B", "kB", "MB", "GB"))
