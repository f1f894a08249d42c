"""Sets up `.venv` in the checkout, then runs something in it. Needs only Python.

python tools/run.py demo              any lazygguf command
python tools/run.py test [ARGUMENTS]  pytest, against ComfyUI too if one is found
python tools/run.py lint              ruff and mypy
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def module(*arguments: object, cwd: Path | None = None) -> None:
    status = subprocess.call([PYTHON, "-m", *map(str, arguments)], cwd=cwd)
    if status:
        raise SystemExit(status)


def comfyui_requirements() -> list[str]:
    """Those of the ComfyUI that the tests will find, but for its large templates package."""
    places = [ROOT.parent.parent, Path.home() / "comfy/ComfyUI"]
    if "COMFYUI_PATH" in os.environ:
        places = [Path(path) for path in [os.environ["COMFYUI_PATH"]] if path]
    for place in places:
        if (place / "comfy/sd.py").is_file():
            lines = (place / "requirements.txt").read_text("utf-8").splitlines()
            return [line for line in lines if line[:1].isalpha() and "templates" not in line]
    return []


def install(extra: str, others: list[str]) -> None:
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    wanted = "\n".join([(ROOT / "pyproject.toml").read_text("utf-8"), *others])
    done = ROOT / ".venv" / f"installed-{extra}"
    if not done.exists() or done.read_text("utf-8") != wanted:
        module("pip", "install", "-e", f".[{extra}]", *others, cwd=ROOT)
        done.write_text(wanted, "utf-8")


def lint() -> None:
    module("ruff", "check", cwd=ROOT)
    module("ruff", "format", "--check", cwd=ROOT)
    # mypy takes a package's name from its folder, and the checkout's may be anything.
    with tempfile.TemporaryDirectory() as folder:
        not_source = shutil.ignore_patterns(".*", "tests", "build", "dist", "*.egg-info")
        shutil.copytree(ROOT, Path(folder, "lazygguf"), ignore=not_source)
        module("mypy", "--config-file", ROOT / "pyproject.toml", "lazygguf", cwd=Path(folder))


def main(command: str = "--help", *arguments: str) -> None:
    if command not in ("test", "lint"):
        install("cpu", [])
        raise SystemExit(subprocess.call([PYTHON.with_name("lazygguf"), command, *arguments]))
    install("dev", comfyui_requirements())
    if command == "test":
        module("pytest", *arguments, cwd=ROOT)
        if not arguments:
            module("pytest", "tests/simulated", cwd=ROOT)
    else:
        lint()


if __name__ == "__main__":
    main(*sys.argv[1:])
