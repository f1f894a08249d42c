"""A benchmark runs to its end. Its times are not judged here."""

import subprocess
import sys

from support import marks
from support.pack import ROOT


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
