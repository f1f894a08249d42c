"""A node's report and lazygguf's warnings, in the form that the graph editor shows."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pkgutil
import threading
from collections.abc import Iterator
from typing import Any

import folder_paths

from .. import host
from . import folders

logger = logging.getLogger("lazygguf")


@functools.cache
def _shown_outputs_class() -> type:
    node_output = pkgutil.resolve_name("comfy_api.latest:io.NodeOutput")

    def initialize(self: Any, outputs: tuple[Any, ...]) -> None:
        node_output.__init__(self, *outputs, ui={"text": [outputs[0]]})

    return type("ShownOutputs", (tuple, node_output), {"__init__": initialize})


def shown(outputs: tuple[Any, ...]) -> Any:
    """Return a node's outputs so that it shows the first. To other callers they are a tuple."""
    as_v3 = host.SHOWN_TEXT.attempt(lambda: _shown_outputs_class()(outputs))
    return as_v3 or {"ui": {"text": [outputs[0]]}, "result": outputs}


def for_the_editor(record: logging.LogRecord) -> str:
    """Return a log record's text, with files named as in the nodes' menus."""
    text = record.getMessage().removeprefix("lazygguf: ")
    for key in folders.KEYS:
        for folder in folder_paths.get_folder_paths(key):
            text = text.replace(os.path.join(folder, ""), "")
    return text


@contextlib.contextmanager
def collecting_warnings(to_log_too: bool = False) -> Iterator[list[str]]:
    """Yield a list that collects the warnings which this thread logs within the block."""
    collected: list[str] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        collected.append(for_the_editor(record))
        return to_log_too

    logger.addFilter(collect)
    try:
        yield collected
    finally:
        logger.removeFilter(collect)
