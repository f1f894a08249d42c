"""A progress bar for the commands that take minutes."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..quantize.progress import Progress

_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Make SIGTERM act as Ctrl+C does within the block, so that a partial file is removed."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """Show a bar on a terminal, and yield the function that is told the share that is done."""
    bar = tqdm(desc=title, total=1000, bar_format=_FORMAT, disable=None, leave=False)
    logs_above_it = contextlib.nullcontext() if bar.disable else logging_redirect_tqdm()
    with stopping_on_sigterm(), bar, logs_above_it:
        yield lambda share: bar.update(round(1000 * share) - bar.n)
