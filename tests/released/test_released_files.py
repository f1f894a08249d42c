"""The files, extras and scripts that releases have told users to open, install or run."""

import json
import subprocess
import sys

import pytest

from support import marks
from support.pack import ROOT

TEMPLATES = [
    "Flux.1 dev text to image (GGUF)",
    "Flux.2 Klein 4B text to image (GGUF)",
    "HiDream-I1 Fast text to image (GGUF)",
    "Lumina 2 text to image (GGUF)",
    "Qwen-Image-Edit image editing (GGUF)",
    "SD3.5 Medium text to image (GGUF)",
    "Wan 2.1 text to video (GGUF)",
    "What is this GGUF file",
    "Z-Image Turbo text to image (GGUF)",
]
API_WORKFLOWS = [
    *("encode_t5", "flux", "flux2_klein", "hidream", "inspect", "lumina2", "qwen_image_edit"),
    *("sd3", "wan", "z_image"),
]
BENCHMARKS = {
    "gpu": "--peer --comfyui",
    "bulk": "",
    "diffusion": "",
    "disk_cache": "",
    "encoders": "--peer --llama-bench --model --only --repeats --device",
    "kernel_speed": "--peer --repeats",
    "loading": "--repeats {memory,checks}",
    "lora": "--peer",
    "prompts": "--peer --model --repeats",
    "quant_errors": "--llama-quantize",
    "quant_sizes": "--comfyui",
    "quantizing": "--llama-quantize --types",
    "scaling": "",
}

# All in one process, because each imports torch.
HELP_OF_EACH = """
import contextlib, io, json, runpy, sys
found = {}
for name in sys.argv[1:]:
    sys.argv = [name, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        runpy.run_path(f"{name}.py", run_name="__main__")
    found[name] = printed.getvalue()
print(json.dumps(found))
"""


def test_the_files_are_there():
    names = ["requirements.txt", "tools/run.py", "benchmarks/chart.py"]
    names += [f"example_workflows/{name}.json" for name in TEMPLATES]
    names += [f"docs/api/{name}.json" for name in API_WORKFLOWS]
    assert [name for name in names if not (ROOT / name).is_file()] == []


def test_the_package_its_command_and_its_extras():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert (project["name"], project["scripts"]["lazygguf"]) == ("lazygguf", "lazygguf.cli:main")
    extras = project["optional-dependencies"]
    assert "llvmlite" in " ".join(extras["cpu"]) and "ray[data]" in " ".join(extras["ray"])


@marks.other_programs
def test_the_benchmarks_take_their_options():
    command = [sys.executable, "-c", HELP_OF_EACH, *BENCHMARKS]
    helps = json.loads(subprocess.check_output(command, cwd=ROOT / "benchmarks"))
    for name, options in BENCHMARKS.items():
        assert {"usage:", *options.split()} <= set(helps[name].split()), name
