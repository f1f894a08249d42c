"""The error in sampled latents that each quant gives the small Flux of `drawn_shapes.py`.

Calibration samples through the node, and the files come from `lazygguf quantize --imatrix`. They
are then loaded by the node and sampled, with prompts and seeds that calibration did not see.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import drawn_shapes
from common import ROOT, find_comfyui, import_folder, start_comfyui, table
from size_errors import SIZES, table_of_sizes

BATCH = 8
SEEN, UNSEEN = drawn_shapes.PROMPTS[:32], drawn_shapes.PROMPTS[32:]
TYPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K"]
CALIBRATIONS = ("Plain", "Diagonal", "Calibrated")


class Subject:
    """The model, its importance, and what it draws unquantized."""

    def __init__(self, path: Path, scratch: Path, pictures: int) -> None:
        import comfy.sd

        from lazygguf.nodes import CalibrateModelGGUF, SaveImatrixGGUF
        from lazygguf.quantize.imatrix import read_imatrix
        from lazygguf.quantize.sources import open_model

        self.model, self.scratch, self.prompts = open_model(path), scratch, UNSEEN[:pictures]
        original = comfy.sd.load_diffusion_model(str(path))
        (calibrating,) = CalibrateModelGGUF().calibrate(original)
        _sample(calibrating, SEEN, first_seed=0)
        SaveImatrixGGUF().save(calibrating, "shapes")
        importance = read_imatrix(next(scratch.glob("shapes_imatrix*")), self.model)
        # This is all that stable-diffusion.cpp's imatrix holds.
        diagonal = {k: dataclasses.replace(each, directions=None) for k, each in importance.items()}
        self.importances = dict(zip(CALIBRATIONS, ({}, diagonal, importance), strict=True))
        self.latents = {"Original": _sample(original, self.prompts, first_seed=1000)}

    def plan(self, mix: str, calibration: str) -> Any:
        from lazygguf.quantize.planning import Options, plan

        return plan(self.model, Options(mix, importance=self.importances[calibration]))

    def file(self, wanted: str | int, calibration: str) -> Path:
        """Return the file of a named mix, or of a size."""
        from lazygguf.quantize.planning import Options
        from lazygguf.quantize.write import quantize

        path = self.scratch / f"{wanted}-{calibration}.gguf"
        options = Options(wanted) if isinstance(wanted, str) else Options(size=wanted)
        if not path.exists():
            importance = self.importances[calibration]
            quantize(self.model, str(path), dataclasses.replace(options, importance=importance))
        return path

    def error(self, wanted: str | int, calibration: str, matmul: str = "exact") -> float:
        """Return the mean of the pictures' relative errors, in percent."""
        from lazygguf.comfyui.diffusion.unet_loader import load_unet

        title = f"{wanted}, {calibration}, {matmul}"
        if title not in self.latents:
            patcher = load_unet(str(self.file(wanted, calibration)), matmul=matmul)
            self.latents[title] = _sample(patcher, self.prompts, first_seed=1000)
        x, y = self.latents["Original"].flatten(1), self.latents[title].flatten(1)
        return 100 * ((y - x).norm(dim=1) / x.norm(dim=1)).mean().item()


def _sample(patcher: Any, prompts: list[drawn_shapes.Prompt], first_seed: int) -> torch.Tensor:
    batches = {first_seed + at: prompts[at : at + BATCH] for at in range(0, len(prompts), BATCH)}
    return torch.cat([drawn_shapes.sample(patcher, each, seed) for seed, each in batches.items()])


def each_mix(subject: Subject, types: list[str]) -> Iterator[list[object]]:
    for mix in types:
        plain, diagonal, calibrated = (subject.error(mix, each) for each in CALIBRATIONS)
        in_int8 = (subject.error(mix, each, "int8") for each in ("Plain", "Calibrated"))
        megabytes = os.path.getsize(subject.file(mix, "Plain")) / 1e6
        less = f"{1 - calibrated / plain:.0%}"
        yield [mix, megabytes, plain, diagonal, calibrated, less, *in_int8]


def save_pictures(subject: Subject, path: Path) -> None:
    """Draw a row for the original, and one for each file that was sampled exactly."""
    from PIL import Image

    titles = [title for title in subject.latents if not title.endswith("int8")]
    print("\nThe rows of the picture:", "; ".join(titles))
    rows = [torch.cat([*drawn_shapes.pictures_of(subject.latents[t][:16])], 1) for t in titles]
    picture = Image.fromarray(torch.cat(rows).numpy())
    picture.resize((2 * picture.width, 2 * picture.height), Image.NEAREST).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the file that drawn_shapes.py wrote")
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--types", nargs="*", default=TYPES)
    parser.add_argument("--pictures", type=int, default=32, help="how many to sample for each file")
    parser.add_argument("--sizes", action="store_true", help="measure --size instead")
    parser.add_argument("--png", type=Path, help="where to draw the pictures")
    args = parser.parse_args()
    start_comfyui(args.comfyui, "cpu")
    importlib.import_module("nodes")
    import folder_paths

    import_folder("lazygguf", ROOT)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.inference_mode():
        folder_paths.set_output_directory(folder)
        subject = Subject(args.model, Path(folder), args.pictures)
        if args.sizes:
            for calibration in ("Plain", "Calibrated"):
                plan_of = functools.partial(subject.plan, calibration=calibration)
                error_of = functools.partial(subject.error, calibration=calibration)
                table_of_sizes(f"{calibration}: error of the latents, %", SIZES, plan_of, error_of)
        else:
            columns = ["Type", "MB", *CALIBRATIONS, "Less error", "Plain, int8", "Calibrated, int8"]
            table("Error of the latents, %", columns, each_mix(subject, args.types))
        if args.png:
            save_pictures(subject, args.png)


if __name__ == "__main__":
    main()
