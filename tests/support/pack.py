"""Imports the checkout as `lazygguf`, whatever its folder is called. As a script: the command."""

import importlib.util
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def import_pack():
    spec = importlib.util.spec_from_file_location("lazygguf", ROOT / "__init__.py")
    sys.modules["lazygguf"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def copy_pack(folder):
    unshipped = shutil.ignore_patterns(".*", "tests", "benchmarks", "build", "dist", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=unshipped, dirs_exist_ok=True)


if __name__ == "__main__":
    del sys.path[0]
    import_pack()
    raise SystemExit(importlib.import_module("lazygguf.cli").main())
