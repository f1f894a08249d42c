"""What the save nodes do: name their files, and write them with the node's progress bar."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import comfy.model_management
import comfy.sd
import folder_paths
from comfy.model_patcher import ModelPatcher

from ...encode.prompts.lines import prompts_in
from ...errors import GGUFError, brief, some
from ...families.node_names import CALIBRATE_NODE, SAVE_IMATRIX_NODE, TITLES
from ...quantize import running
from ...quantize.imatrix import write_imatrix
from ...quantize.model import Model
from ...quantize.planning import Options
from ...quantize.write import quantize
from ...storage.sizes import size_text
from .. import host
from ..calibration import gatherer_of
from ..progress import NodeProgress
from . import merged, unsaved
from .diffusion_model import diffusion_model_of
from .encoders import encoders_of

# For the GPU's work on one weight, and for calibration's batch and Hessian.
_WORKING_BYTES, _CALIBRATION_BYTES = 1 << 30, 5 << 30
_STEPS = 1000


class _Part(NamedTuple):
    """One file to write. `how` and `settings` are for its line."""

    label: str
    model: Model
    options: Options
    how: str
    settings: list[str]


def _next_path(prefix: str, label: str) -> str:
    """Return the next free path in the output folder, numbered as the stock save nodes do."""
    try:
        output = folder_paths.get_output_directory()
        folder, stem, counter, *_ = folder_paths.get_save_image_path(f"{prefix}_{label}", output)
    except Exception as error:  # ComfyUI raises no narrower class for a path that leads outside.
        found = f"nothing can be saved under this name ({brief(error, 80)})"
        raise GGUFError(brief(prefix), found, "Give a name inside the output folder.") from error
    return os.path.join(folder, f"{stem}_{counter:05}_.gguf")


def _shown(path: str) -> str:
    return os.path.relpath(path, folder_paths.get_output_directory())


def save_imatrix(model: ModelPatcher, prefix: str) -> str:
    """Write what a model has gathered to an imatrix file, and return a line about it."""
    host.SAVING.require()
    title = TITLES[SAVE_IMATRIX_NODE]
    if (gatherer := gatherer_of(model, title)) is None:
        found = f"this model has not come through {TITLES[CALIBRATE_NODE]}"
        raise GGUFError(title, found, "Put that node before the sampler, and connect its MODEL.")
    path = _next_path(prefix, "imatrix")
    write_imatrix(path, gatherer.importance, gatherer.calls)
    return f"{_shown(path)}, {size_text(os.path.getsize(path))}, from {gatherer.calls} model calls"


def _diffusion_part(model: ModelPatcher, options: Options) -> _Part:
    gatherer = gatherer_of(model, merged.TITLE)
    how = f", not calibrated: that takes {TITLES[CALIBRATE_NODE]}" if options.prompts else ""
    options = replace(options, prompts=())
    if gatherer:
        how = f", calibrated on {gatherer.calls} model calls"
        options = replace(options, importance=dict(gatherer.importance))
    return _Part(options.type, diffusion_model_of(model), options, how, unsaved.settings_of(model))


def _encoder_parts(clip: comfy.sd.CLIP, options: Options) -> Iterator[_Part]:
    settings = unsaved.settings_of(clip.patcher, clip)
    for each in encoders_of(clip):
        used = options.prompts if running.can_run(each) else ()
        how = (
            ""
            if not options.prompts
            else ", calibrated"
            if used
            else ", which cannot be calibrated"
        )
        label = f"{each.path}_{options.type}"
        yield _Part(label, each, replace(options, prompts=used), how, settings)


def save(
    model: ModelPatcher | None, clip: comfy.sd.CLIP | None, mix: str, prefix: str, text: str | None
) -> str:
    """Write the model and each encoder of `clip` to a GGUF file, and return a line for each file.

    `text` has the prompts to calibrate with, or is None for no calibration.
    """
    host.SAVING.require()
    prompts = [] if text is None else prompts_in(text) or running.built_in_prompts("calibration")
    if model is None and clip is None:
        raise GGUFError(merged.TITLE, "there is nothing to save", "Connect a MODEL or a CLIP.")
    device = comfy.model_management.get_torch_device()
    # This comes first, because the parts hold on to the weights wherever those then are.
    if device.type != "cpu":
        room = _CALIBRATION_BYTES if prompts else _WORKING_BYTES
        comfy.model_management.free_memory(room, device)
    options = Options(mix, prompts=prompts, device=device)
    parts = [] if model is None else [_diffusion_part(model, options)]
    parts += [] if clip is None else _encoder_parts(clip, options)
    bar, lines = NodeProgress(_STEPS), []
    total, done = sum(part.model.size for part in parts), 0

    def progress(share: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.move_to(int(_STEPS * (done + share * part.model.size) / total))

    for part in parts:
        path = _next_path(prefix, part.label)
        written = quantize(part.model, path, part.options, progress)
        done += part.model.size
        line = f"{_shown(path)}, {size_text(written.nbytes)}{part.how}"
        if reason := written.plan.why_larger:
            line += f", {written.plan.bits:.2f} bits a weight, because {reason}"
        line += f", without the settings {some(part.settings, 8)}" if part.settings else ""
        lines.append(line)
    return "\n".join(lines)
