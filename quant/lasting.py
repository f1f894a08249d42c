"""Marks the allocations on a GPU that are made as a layer runs, and outlast its call.

ComfyUI records what a forward allocates, and what outlasts it there wastes memory and stalls the
GPU. `comfyui/layers.py` therefore puts the context that pauses the recording in `allocation`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

allocation: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
