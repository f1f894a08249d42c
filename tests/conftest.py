import os
import sys
import tempfile
from pathlib import Path

import pytest

from support.pack import ROOT, import_pack
from support.places import COMFYUI

# With the checkout on the path, its nodes.py would hide ComfyUI's.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]

# The simulated device stays for the life of a process, so its tests run only when they are named.
collect_ignore = ["simulated"]

WITH_COMFYUI = COMFYUI is not None and not os.environ.get("TRITON_INTERPRET")
if WITH_COMFYUI:
    sys.path.insert(0, str(COMFYUI))
    from comfy.cli_args import args

    _base = tempfile.TemporaryDirectory()
    args.cpu, args.base_directory = True, _base.name
    import utils.extra_config  # noqa: F401  (before an old ComfyUI hides this package behind a module)
else:
    collect_ignore.append("comfyui")

import_pack()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the tests marked slow too")


def pytest_collection_modifyitems(config, items):
    if not config.option.all:
        slow = [item for item in items if item.get_closest_marker("slow")]
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)


def pytest_terminal_summary(terminalreporter):
    found = (
        f"ran against {COMFYUI}" if WITH_COMFYUI else "were skipped: set COMFYUI_PATH to run them"
    )
    terminalreporter.write_line(f"The ComfyUI tests {found}")


@pytest.fixture
def fresh_choices(monkeypatch):
    """As if no backend had been tried yet."""
    from lazygguf.quant.backends import selection

    monkeypatch.setattr(selection.choose, "results", {})
    monkeypatch.setattr(selection, "_warned", set())


@pytest.fixture
def command(capsys):
    """Run `lazygguf ...`, and return its exit status, output and errors."""
    from lazygguf.cli import main

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def encoded(command, tmp_path):
    """Run `lazygguf encode -o`, and return the tensors that it saved."""
    from safetensors.torch import load_file

    def run(*arguments):
        assert command("encode", *arguments, "-o", tmp_path / "out.safetensors")[0] == 0
        return {
            key: value.clone() for key, value in load_file(tmp_path / "out.safetensors").items()
        }

    return run
