"""Runs a scenario in a process of its own, against an edited copy of the real ComfyUI."""

import importlib
import logging
import multiprocessing
import os
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from .pack import import_pack

# Later than the tested release, and before those from which lazygguf expects more names.
RELEASE = "0.41.0"

_NOT_NEEDED = shutil.ignore_patterns(
    ".*", "comfy_api_nodes", "models", "tests", "tests-unit", "blueprints", "custom_nodes", "user"
)
_SLOW_IMPORTS = ["torch", "torch._dynamo", "torchvision", "scipy.stats", "transformers", "pytest"]


def replace(path, old, new):
    """An edit of each place where a file has `old`. It fails if there is none."""

    def edit(root):
        text = (root / path).read_text("utf-8")
        assert old in text, f"{path} no longer has {old!r}"
        (root / path).write_text(text.replace(old, new), "utf-8")

    return edit


def rename(old, new, *paths):
    """An edit that renames a word, as an IDE would, in the files that have it."""

    def edit(root):
        for path in paths:
            text, count = re.subn(rf"\b{old}\b", new, (root / path).read_text("utf-8"))
            assert count, f"{path} no longer has {old}"
            (root / path).write_text(text, "utf-8")

    return edit


def append(path, code):
    def edit(root):
        with (root / path).open("a", encoding="utf-8") as file:
            file.write(f"\n\n{code}\n")

    return edit


def copy_with(comfyui, folder, edits, release=RELEASE):
    def ignore(parent, names):
        return _NOT_NEEDED(parent, names) if Path(parent) == comfyui else ()

    root = shutil.copytree(comfyui, folder / "ComfyUI", ignore=ignore)
    (root / "comfyui_version.py").write_text(f'__version__ = "{release}"\n')
    for edit in edits:
        edit(root)
    return root


def _in_the_copy(root, real, scenario, arguments):
    sys.path[:] = [str(root), *(entry for entry in sys.path if entry != str(real))]
    os.environ["COMFYUI_PATH"] = str(root)
    from comfy.cli_args import args

    args.cpu = True
    import utils.extra_config  # noqa: F401

    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("lazygguf").addHandler(handler)
    import_pack()
    found = importlib.import_module("support.scenarios").run(scenario, root, arguments)
    return SimpleNamespace(**found, warnings=warnings)


def observe(root, scenario, *arguments):
    """What a function of `scenarios.py` finds, and lazygguf's warnings."""
    from .places import COMFYUI  # The other process must import that later.

    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:
        context.set_forkserver_preload(_SLOW_IMPORTS)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_in_the_copy, root, COMFYUI, scenario, arguments).result(600)


def is_right(outcome):
    return isinstance(outcome, float) and outcome < 1e-5


def names_both_versions(text):
    return isinstance(text, str) and f"ComfyUI {RELEASE}" in text and "tested with 0.33.0" in text


def assert_said_once(warnings, *phrases):
    """There is one warning for each phrase, and no other."""
    assert len(warnings) == len(phrases), warnings
    assert all(any(phrase in text for text in warnings) for phrase in phrases), warnings
    assert all(map(names_both_versions, warnings)), warnings
