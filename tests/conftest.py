import gc
import sys
import tempfile
from pathlib import Path

import pytest

from support import not_run
from support.pack import ROOT, import_pack
from support.places import COMFYUI

# With the checkout on the path, its nodes.py would hide ComfyUI's.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]

# The simulated device stays for the life of a process, so its tests run only when they are named.
collect_ignore = ["simulated"]

if COMFYUI:
    sys.path.insert(0, str(COMFYUI))
    from comfy.cli_args import args

    _base = tempfile.TemporaryDirectory()
    args.cpu, args.base_directory = True, _base.name
    import utils.extra_config  # noqa: F401  (before an old ComfyUI hides this package behind a module)
else:
    # Portable ComfyUI's Python has ComfyUI on its path whatever it runs.
    sys.path[:] = [entry for entry in sys.path if not Path(entry, "comfy/sd.py").is_file()]
    collect_ignore.append("comfyui")
    not_run.ABSENT_PARTS.append("all tests in ComfyUI: set COMFYUI_PATH to its folder")

import_pack()


def pytest_addoption(pluginmanager):
    pluginmanager.register(not_run)


def pytest_collection_finish():
    gc.freeze()  # Many tests collect garbage, and need not search all that has been imported.


def pytest_report_header():
    return f"ComfyUI: {COMFYUI}"


@pytest.fixture
def fresh_choices(monkeypatch):
    """As if no backend had been tried yet."""
    from lazygguf.quant.backends import selection
    from lazygguf.quant.int8 import selection as int8_selection

    for module in (selection, int8_selection):
        monkeypatch.setattr(module.choose, "results", {})
        monkeypatch.setattr(module, "_warned", set())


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
