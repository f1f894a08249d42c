"""Which ComfyUI the tests run against, and what an older one may lack."""

import importlib
import re

import pytest

from .places import COMFYUI

# The release that the tests are written against.
TESTED = (0, 33, 0)


def _read_version():
    text = (COMFYUI / "comfyui_version.py").read_text("utf-8")
    return tuple(map(int, re.search(r'__version__ = "(\d+)\.(\d+)\.(\d+)', text).groups()))


COMFYUI_VERSION = _read_version() if COMFYUI else None


def comfyui_lacks(what):
    """Skip the test on an older ComfyUI. On any other the lack is a rename, and fails the test."""
    if COMFYUI_VERSION < TESTED:
        pytest.skip("what this older ComfyUI does not have")
    pytest.fail(f"this ComfyUI has no {what}")


def comfyui_module(name):
    """Import a module that an older ComfyUI may lack."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        comfyui_lacks(name)
