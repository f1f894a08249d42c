"""Sets up `.venv` in the checkout, then runs something in it. Needs only Python.

python tools/run.py demo              any lazygguf command
python tools/run.py test              the everyday tests, against ComfyUI too if one is found
python tools/run.py test --all        the slow ones too, and the everyday ones on older ComfyUIs
python tools/run.py test ARGUMENTS    one run of pytest, in one process
python tools/run.py lint              ruff and mypy
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
NO_TESTS_COLLECTED = 5  # An exit status of pytest.


def module(*arguments: object, cwd: Path | None = None) -> None:
    status = subprocess.call([PYTHON, "-m", *map(str, arguments)], cwd=cwd)
    if status:
        raise SystemExit(status)


def comfyui_requirements() -> list[str]:
    """Return the requirements of the tests' ComfyUI, but for its large templates package."""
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
        if importlib.util.find_spec("venv") is None:
            raise SystemExit(
                "This Python has no venv, like portable ComfyUI's. Use one from python.org, or "
                f"run a command directly: {sys.executable} {ROOT} COMMAND"
            )
        subprocess.check_call([sys.executable, "-m", "venv", ROOT / ".venv"])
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


def run_pytest(arguments: list[str], settings: dict[str, str]) -> tuple[bool, list[str]]:
    """Run pytest in parallel. Return whether it passed, and what it says did not run."""
    # Workers share the cores, so an idle OpenMP thread must not spin. Two threads still show races.
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    # A file's tests stay in one worker, so that its server starts once.
    parallel = ["-n", "auto", "--maxprocesses", "6", "--dist", "loadfile"]
    with tempfile.TemporaryDirectory() as folder:
        not_run = Path(folder, "not-run.txt")
        not_run.touch()
        environment = {**threads, **os.environ, **settings, "LAZYGGUF_NOT_RUN_FILE": str(not_run)}
        command = [str(PYTHON), "-m", "pytest", *parallel, *arguments]
        status = subprocess.call(command, cwd=ROOT, env=environment)
        lines = not_run.read_text("utf-8").splitlines()
    # Finding no tests is a failure, unless the run has said why there are none.
    return status == 0 or (status == NO_TESTS_COLLECTED and bool(lines)), lines


def test(with_slow: bool) -> None:
    options = ["--all"] if with_slow else []
    # A process cannot remove the simulated device, so its tests have a run of their own.
    runs: dict[str, tuple[list[str], dict[str, str]]] = {
        "On the CPU": (options, {}),
        "On the simulated device": ([*options, "tests/simulated"], {}),
    }
    older = [path.parents[1] for path in sorted(Path.home().glob("comfy/ComfyUI-*/comfy/sd.py"))]
    for comfyui in older if with_slow else []:
        for folder in ("tests/comfyui", "tests/simulated"):
            arguments = [*options, "-m", "oldest or not slow", folder]
            runs[f"{comfyui.name}, {folder}"] = (arguments, {"COMFYUI_PATH": str(comfyui)})
    results = {title: run_pytest(*run) for title, run in runs.items()}

    print()
    for title, (passed, not_run) in results.items():
        print(f"{title}: {'no failures' if passed else 'FAILED'}")
        for line in not_run:
            print(f"    Did not run: {line}")
    if not with_slow:
        print("Did not run: the oldest ComfyUI, which is left for --all")
    elif not older:
        print("Did not run: the oldest ComfyUI. Put it in ~/comfy/ComfyUI-0.8.0")
    if not all(passed for passed, _ in results.values()):
        raise SystemExit(1)


def main(command: str = "--help", *arguments: str) -> None:
    if command not in ("test", "lint"):
        install("cpu", [])
        raise SystemExit(subprocess.call([PYTHON.with_name("lazygguf"), command, *arguments]))
    install("dev", comfyui_requirements())
    if command == "lint":
        lint()
    elif arguments in ((), ("--all",)):
        test(with_slow=bool(arguments))
    else:
        module("pytest", *arguments, cwd=ROOT)


if __name__ == "__main__":
    main(*sys.argv[1:])
