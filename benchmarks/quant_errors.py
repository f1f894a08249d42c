"""Size against conditioning error for each mix, on real weights, and beside `llama-quantize`.

Calibration and comparison each use their built-in prompts, which have none in common.
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import ROOT, import_folder, table

import_folder("lazygguf", ROOT, run=False)

from lazygguf.families.readings import BARE, Reading  # noqa: E402
from lazygguf.quantize import running  # noqa: E402
from lazygguf.quantize.conditioning import conditioning_error, readings_of  # noqa: E402
from lazygguf.quantize.model import CPU  # noqa: E402
from lazygguf.quantize.planning import Options, Plan, plan  # noqa: E402
from lazygguf.quantize.sources import open_model  # noqa: E402
from lazygguf.quantize.types import mixes  # noqa: E402
from lazygguf.quantize.write import quantize  # noqa: E402
from size_errors import SIZES, table_of_sizes  # noqa: E402

QUANTIZED = [name for name in mixes.MIXES if "Q" in name]
CALIBRATED = ["Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"]
BESIDE_LLAMA_CPP = ["Q4_K_M", "Q3_K_M"]


class Subject:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self.original, self.scratch = open_model(folder), scratch
        self.prompts = running.built_in_prompts("comparison")
        self._errors: dict[tuple[Path, str, Reading], float] = {}
        scratch.mkdir(exist_ok=True)

    def ours(self, wanted: str | int, calibrated: bool = False) -> Path:
        """Return the file of a named mix, or of a size."""
        path = self.scratch / f"{wanted}-{calibrated}.gguf"
        if not path.exists():
            prompts = running.built_in_prompts("calibration") if calibrated else ()
            choice = {"type": wanted} if isinstance(wanted, str) else {"size": wanted}
            quantize(self.original, str(path), Options(**choice, prompts=prompts))
        return path

    def llama_cpps(self, program: str, mix: str) -> Path:
        path = self.scratch / f"{mix}-llama.gguf"
        subprocess.run([program, self.ours("F32"), path, mix], check=True, capture_output=True)
        return path

    def error(self, path: Path, matmul: str = "exact", reading: Reading = BARE) -> float:
        if (key := (path, matmul, reading)) not in self._errors:
            quant = open_model(path)
            found = conditioning_error(self.original, quant, self.prompts, CPU, matmul, reading)
            self._errors[key] = 100 * found.error
        return self._errors[key]

    def padded_error(self, path: Path) -> float | None:
        """Measure the error as Flux runs T5: padded to 256 tokens, with no mask."""
        padded = [reading for reading in readings_of(self.original) if reading.padded_to]
        return self.error(path, reading=padded[0]) if padded else None


def each_size(name: str, subject: Subject, sizes: list[str], calibrated: bool) -> None:
    def plan_of(mix: str) -> Plan:
        return plan(subject.original, Options(mix, prompts=["any"] if calibrated else ()))

    def error_of(reading: Reading, wanted: str | int) -> float:
        return subject.error(subject.ours(wanted, calibrated), reading=reading)

    for reading in readings_of(subject.original):
        how = "calibrated" if calibrated else "plain"
        title = f"{name}, {how}, {reading.model or 'bare'}: error, %"
        table_of_sizes(title, sizes, plan_of, functools.partial(error_of, reading))


def each_mix(subjects: dict[str, Subject], names: list[str]) -> Iterator[list[object]]:
    for mix in names:
        row: list[object] = [mix]
        for subject in subjects.values():
            calibrated = subject.error(subject.ours(mix, True)) if mix in CALIBRATED else None
            path = subject.ours(mix)
            row += [os.path.getsize(path) / 1e6, subject.error(path), calibrated]
        yield row


def in_int8(subjects: dict[str, Subject], names: list[str]) -> Iterator[list[object]]:
    def growth(subject: Subject, path: Path) -> str:
        return f"{subject.error(path, 'int8') / subject.error(path):.3f}"

    for mix in names:
        yield [mix, *(growth(subject, subject.ours(mix)) for subject in subjects.values())]


def beside_llama_cpp(subjects: dict[str, Subject], program: str) -> Iterator[list[object]]:
    for name, subject in subjects.items():
        for mix in BESIDE_LLAMA_CPP:
            paths = subject.llama_cpps(program, mix), subject.ours(mix, True)
            theirs, ours = map(subject.error, paths)
            grown = os.path.getsize(paths[1]) - os.path.getsize(paths[0])
            less = f"{1 - ours / theirs:.0%}"
            yield [name, mix, grown, theirs, less, *map(subject.padded_error, paths)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="NAME=FOLDER", help="Hugging Face folders")
    parser.add_argument("--llama-quantize", metavar="PATH")
    parser.add_argument("--types", nargs="*", default=QUANTIZED)
    parser.add_argument("--int8", action="store_true", help="measure what that matmul adds instead")
    parser.add_argument("--sizes", nargs="*", help=f"measure --size instead, at {' '.join(SIZES)}")
    parser.add_argument("--calibrate", action="store_true", help="calibrate for --sizes")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the files, which a later run reuses"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folders, scratch = (
            dict(model.split("=", 1) for model in args.models),
            args.keep or temporary,
        )
        subjects = {name: Subject(Path(folders[name]), Path(scratch, name)) for name in folders}
        if args.sizes is not None:
            for name, subject in subjects.items():
                each_size(name, subject, args.sizes or SIZES, args.calibrate)
            return None
        if args.int8:
            title = "Conditioning error in int8, as a multiple of exact's"
            return table(title, ["Type", *subjects], in_int8(subjects, args.types))
        columns = [each for name in subjects for each in (f"{name}, MB", "Plain", "Calibrated")]
        table("Conditioning error, %", ["Type", *columns], each_mix(subjects, args.types))
        if args.llama_quantize:
            columns = ["Model", "Type", "Bytes more", "llama-quantize", "Less error"]
            columns += ["Padded: llama-quantize", "Padded: calibrated"]
            rows = beside_llama_cpp(subjects, args.llama_quantize)
            table("Calibrated, beside llama-quantize's plain files", columns, rows)


if __name__ == "__main__":
    main()
