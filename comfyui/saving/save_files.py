"""What the save nodes do: write their files with the node's progress bar, and report on them."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import comfy.model_management
import comfy.sd
import folder_paths
from comfy.model_patcher import ModelPatcher

from ...encode.prompts.lines import prompts_in
from ...errors import GGUFError, some
from ...families.node_names import CALIBRATE_NODE, SAVE_IMATRIX_NODE, TITLES, UNET_LOADER
from ...quantize import running
from ...quantize.imatrix import write_imatrix
from ...quantize.model import Model
from ...quantize.planning import Options
from ...quantize.progress import Progress
from ...quantize.types.mixes import MIXES
from ...quantize.write import quantize
from ...storage.sizes import size_text
from .. import host
from ..calibration import gatherer_of
from ..progress import NodeProgress
from ..ui import folders
from . import merged, output_paths, unsaved
from .diffusion_model import diffusion_model_of
from .encoders import encoders_of

logger = logging.getLogger("lazygguf")

_LOADERS = {folders.UNET: TITLES[UNET_LOADER], folders.CLIP: "a GGUF CLIP loader"}
_NEEDS_NONE = ", without calibration, which only a quant needs"

# For the GPU's work on one weight, and for calibration's batch and Hessian.
_WORKING_BYTES, _CALIBRATION_BYTES = 1 << 30, 5 << 30
_STEPS = 1000


class _Part(NamedTuple):
    """One file to write. `how`, `settings` and its loader's `folder_key` are for its line."""

    folder_key: str
    label: str
    model: Model
    options: Options
    how: str
    settings: list[str]


def _shown(path: str) -> str:
    return os.path.relpath(path, folder_paths.get_output_directory())


def save_imatrix(model: ModelPatcher, prefix: str) -> str:
    """Write what a model has gathered to an imatrix file, and return a line about it."""
    host.SAVING.require()
    title = TITLES[SAVE_IMATRIX_NODE]
    if (gatherer := gatherer_of(model, title)) is None:
        found = f"this model has not come through {TITLES[CALIBRATE_NODE]}"
        raise GGUFError(title, found, "Put that node before the sampler, and connect its MODEL.")
    path = output_paths.next_path(prefix, "imatrix")
    with output_paths.naming_failed_write(path):
        write_imatrix(path, gatherer.importance, gatherer.calls)
    output_paths.remember([path])
    return f"{_shown(path)}, {size_text(os.path.getsize(path))}, from {gatherer.calls} model calls"


def _diffusion_part(model: ModelPatcher, options: Options) -> _Part:
    gatherer = gatherer_of(model, merged.TITLE)
    how = f", not calibrated: that takes {TITLES[CALIBRATE_NODE]}" if options.prompts else ""
    used = replace(options, prompts=())
    if MIXES[options.type].is_float:
        how = _NEEDS_NONE if gatherer or options.prompts else ""
    elif gatherer:
        how = f", calibrated on {gatherer.calls} model calls"
        used = replace(used, importance=dict(gatherer.importance))
    settings = unsaved.settings_of(model)
    return _Part(folders.UNET, options.type, diffusion_model_of(model), used, how, settings)


def _encoder_parts(clip: comfy.sd.CLIP, options: Options) -> Iterator[_Part]:
    settings = unsaved.settings_of(clip.patcher, clip)
    for each in encoders_of(clip):
        used = replace(options, prompts=())
        if not options.prompts:
            how = ""
        elif MIXES[options.type].is_float:
            how = _NEEDS_NONE
        elif running.can_run(each):
            how, used = ", calibrated", options
        else:
            how = ", which cannot be calibrated"
        yield _Part(folders.CLIP, f"{each.path}_{options.type}", each, used, how, settings)


def _how_to_load(part: _Part, path: str) -> str:
    if name := folders.name_in_menu(part.folder_key, path):
        return f"Press R, and choose {name} in {_LOADERS[part.folder_key]}."
    return (
        f"No loader looks there. Move it to {folders.folder_of(part.folder_key)}, "
        f"or begin the next prefix with {folders.SAVED}/."
    )


def _write(part: _Part, path: str, progress: Progress) -> str:
    """Write one file, and return its line."""
    with output_paths.naming_failed_write(path):
        written = quantize(part.model, path, part.options, progress)
    line = f"{_shown(path)}, {size_text(written.nbytes)}{part.how}"
    if reason := written.plan.why_larger:
        line += f", {written.plan.bits:.2f} bits a weight, because {reason}"
    line += f", without the settings {some(part.settings, 8)}" if part.settings else ""
    return f"{line}. {_how_to_load(part, path)}"


def _write_all(parts: list[_Part], prefix: str) -> str:
    for part in parts:
        output_paths.checked_stem(prefix, part.label)
    bar = NodeProgress(_STEPS)
    lines: dict[str, str] = {}
    total, done = sum(part.model.size for part in parts), 0

    def progress(share: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.move_to(int(_STEPS * (done + share * part.model.size) / total))

    try:
        for part in parts:
            path = output_paths.next_path(prefix, part.label)
            lines[path] = _write(part, path, progress)
            done += part.model.size
    finally:
        if len(lines) < len(parts):  # ComfyUI shows no output of a cancelled or failed node.
            for line in lines.values():
                logger.warning("lazygguf: the save was stopped, but had finished %s", line)
    output_paths.remember(list(lines))
    return "\n".join(lines.values())


def save(
    model: ModelPatcher | None,
    clip: comfy.sd.CLIP | None,
    mix: str,
    prefix: str,
    calibrate: bool,
    text: str,
) -> str:
    """Write the model and each encoder of `clip` to a GGUF file, and return a line for each file.

    `text` has the prompts to calibrate with.
    """
    host.SAVING.require()
    if model is None and clip is None:
        raise GGUFError(merged.TITLE, "there is nothing to save", "Connect a MODEL or a CLIP.")
    prompts = (prompts_in(text) or running.built_in_prompts("calibration")) if calibrate else []
    if text.strip() and not calibrate:
        logger.warning(
            "lazygguf: the prompts are not used, because calibrate is off. "
            "Turn it on to calibrate a text encoder with them."
        )
    device = comfy.model_management.get_torch_device()
    # This comes first, because the parts hold on to the weights wherever those then are.
    if device.type != "cpu":
        room = _CALIBRATION_BYTES if prompts else _WORKING_BYTES
        comfy.model_management.free_memory(room, device)
    options = Options(mix, prompts=prompts, device=device)
    parts = [] if model is None else [_diffusion_part(model, options)]
    parts += [] if clip is None else _encoder_parts(clip, options)
    return _write_all(parts, prefix)
