"""A benchmark runs to its end. Its times are not judged here."""

import os
import subprocess
import sys

import pytest

from support import marks
from support.pack import ROOT
from support.places import COMFYUI


@marks.other_programs
def test_the_kernels_are_timed_for_a_type_that_gguf_py_lacks():
    command = [
        sys.executable,
        ROOT / "benchmarks/kernel_speed.py",
        "--device",
        "cpu",
        "--repeats",
        "1",
    ]
    command += ["--types", "Q2_0", "Q4_K", "--tokens"]
    output = subprocess.check_output(command, text=True)
    assert "\n| Q2_0 | " in output and "\n| Q4_K | " in output


SCRIPTS = ["gpu", "kernel_speed", "lora", "diffusion", "encoders"]


@pytest.mark.parametrize("name", marks.everyday(SCRIPTS, ["lora"], marks.other_programs))
def test_the_gpu_reports_scripts_start_in_portable_python(name, tmp_path):
    """`-I` leaves the script's folder off the path, as that Python's `._pth` file does."""
    command = [sys.executable, "-I", ROOT / f"benchmarks/{name}.py", "--help"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).startswith("usage:")


@marks.other_programs
@pytest.mark.skipif(COMFYUI is None, reason="needs ComfyUI")
def test_the_reports_tests_without_comfyui_leave_it_out_where_it_is_on_the_path():
    command = [sys.executable, "-m", "pytest", "--collect-only", "tests/quant/test_once.py"]
    environment = os.environ | {"COMFYUI_PATH": "", "PYTHONPATH": str(COMFYUI)}
    environment.pop("LAZYGGUF_NOT_RUN_FILE", None)
    assert "ComfyUI: None" in subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_the_runner_says_what_to_do_in_a_python_without_venv(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/run.py").write_bytes((ROOT / "tools/run.py").read_bytes())
    program = "import runpy, sys; sys.modules['venv'] = None; "
    program += "runpy.run_path('tools/run.py', run_name='__main__')"
    command = [sys.executable, "-c", program, "doctor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("This Python has no venv")
