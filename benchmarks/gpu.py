"""Every GPU test and benchmark, as tables to paste into a bug report. Run it with ComfyUI's Python.

It ends within eight minutes: a part that overruns its share is stopped, and the report says so.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).parent))  # Portable ComfyUI's Python leaves it out.
from common import ROOT, backends_on, find_comfyui, import_folder, table

# By when, in seconds from the start, each part must have ended. What one saves, the next may use.
DEADLINES = {"tests": 170, "kernel_speed": 230, "lora": 260, "diffusion": 350, "encoders": 460}

# The types that most files use.
TYPES = ["Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]

STARTED = time.monotonic()


class Program:
    """A Python program in a process of its own, so that a crash or a hang costs only its part."""

    def __init__(self, arguments: list[object], environment: dict[str, str]) -> None:
        self.output, self.errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.process = psutil.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | environment | {"PYTHONIOENCODING": "utf-8"},
            stdout=self.output,
            stderr=self.errors,
        )

    def finish(self, deadline: float) -> tuple[str, str | None]:
        """Wait, and return what it printed, and what went wrong if anything did."""
        try:
            status = self.process.wait(max(0, STARTED + deadline - time.monotonic()))
        except psutil.TimeoutExpired:
            for process in (*self.process.children(recursive=True), self.process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            status = None
        self.output.seek(0)
        self.errors.seek(0)
        output, errors = (
            file.read().decode(errors="replace") for file in (self.output, self.errors)
        )
        if status is None:
            return output, "stopped: out of time"
        return output, f"failed: {(errors.strip() or output.strip())[-300:]}" if status else None


def _machine(device: torch.device, comfyui: Path | None) -> list[list[str]]:
    card = platform.machine()
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        card = f"{found.name}, {found.major}.{found.minor}, {found.total_memory / 2**30:.0f} GiB"
    release = (comfyui / "comfyui_version.py").read_text().split('"')[-2] if comfyui else "none"
    return [
        ["Device", f"{device}: {card}"],
        ["System", f"{platform.platform()}, {psutil.virtual_memory().total / 2**30:.0f} GiB"],
        ["Python, torch", f"{platform.python_version()}, {torch.__version__}"],
        ["ComfyUI", release],
    ]


def _tests(device: torch.device, comfyui: Path | None) -> Iterator[list[str]]:
    """Run the tests side by side, since most of their time goes to compiling and to servers."""
    from lazygguf.quant.backends.selection import backends_for

    if importlib.util.find_spec("pytest") is None:
        yield ["all", "not run: pip install pytest"]
        return
    pytest: list[object] = ["-m", "pytest", "--all", "-q", "--tb=no", "-rfE"]
    pytest += ["-p", "no:cacheprovider", "-m", "not gpu" if device.type == "cpu" else "gpu"]
    programs = {
        backend.name: Program(
            [
                *pytest,
                "tests/quant/backends/test_kernels.py",
                "-k",
                f"{backend.name}-{device.type}",
            ],
            {"COMFYUI_PATH": ""},
        )
        for backend in backends_for(device)
    }
    programs["quantizing"] = Program(
        [*pytest, "tests/quantize/blocks/test_rows.py"], {"COMFYUI_PATH": ""}
    )
    if comfyui:
        server_tests = [*pytest, "tests/comfyui/test_memory_modes_served.py"]
        for work in ("conditioning", "sampling"):
            program = Program([*server_tests, "-k", work], {"COMFYUI_PATH": str(comfyui)})
            programs[f"ComfyUI's memory modes, {work}"] = program
    for name, program in programs.items():
        output, trouble = program.finish(DEADLINES["tests"])
        lines = output.strip().splitlines()
        failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
        if trouble and not failures:
            yield [name, " ".join(trouble.split())]
        else:
            yield [name, "; ".join([lines[-1], *failures[:3]])]


def _benchmarks(device: torch.device, args: argparse.Namespace) -> dict[str, list[object]]:
    """Return each benchmark's arguments. On a CPU, which only tries this script, they are small."""
    on_cpu = device.type == "cpu"
    peer = ["--peer", args.peer] if args.peer else []
    kernels = ["--device", device, "--types", *TYPES, "--repeats", 3, *peer]
    kernels += ["--tokens", 1] if on_cpu else ["--dtype", "bfloat16", "--tokens", 1, 4, 8, 16, 4096]
    if not args.comfyui:
        return {"kernel_speed": kernels}
    packs = ["--comfyui", args.comfyui, *peer]
    where = ["--device", "cpu" if on_cpu else "gpu"]
    # T5-XXL in float32 is 19 GB, and ComfyUI builds it in RAM first.
    vram = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    dense = ["dense"] if min(vram, psutil.virtual_memory().available) > 22e9 else []
    compiled = [f"{name}-only" for name in backends_on(device) if name != "torch"]
    contenders = [*(compiled or ["torch-only"]), "int8", *dense, "ComfyUI-GGUF"]
    return {
        "kernel_speed": kernels,
        "lora": [*packs, "--device", device, "--repeats", 5],
        "diffusion": [*packs, *where, *(["--size", 64, "--depth", 1, "--repeats", 1] * on_cpu)],
        "encoders": [*packs, *where, "--model", "t5-xxl", "--repeats", 1, "--only", *contenders],
    }


def _folder(argument: str) -> Path:
    return Path(argument).resolve()


def main() -> int:
    import_folder("lazygguf", ROOT, run=False)
    from lazygguf.cli.devices import default_device, device_named

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=_folder, default=find_comfyui())
    parser.add_argument("--peer", type=_folder, help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--device", help="a torch device (default: the GPU)")
    args = parser.parse_args()
    device = device_named(args.device or default_device())
    if device.type == "cpu" and not args.device:
        raise SystemExit(f"torch {torch.__version__} finds no GPU. Run this with ComfyUI's Python.")

    table("lazygguf's GPU report", ["", ""], _machine(device, args.comfyui))
    results = list(_tests(device, args.comfyui))
    table("Tests", ["", "Result"], results)
    troubles = [result for _, result in results if re.search("failed|error|stopped", result)]
    for name, arguments in _benchmarks(device, args).items():
        program = Program([ROOT / f"benchmarks/{name}.py", *arguments], {})
        output, trouble = program.finish(DEADLINES[name])
        print(output.rstrip(), flush=True)
        if trouble:
            troubles.append(trouble)
            print(f"\nbenchmarks/{name}.py {trouble}", flush=True)
    print(f"\nTook {time.monotonic() - STARTED:.0f} s.")
    return int(bool(troubles))


if __name__ == "__main__":
    raise SystemExit(main())
