"""What Save as GGUF does: names its files, and writes them with the node's progress bar."""

from __future__ import annotations

import os

import comfy.model_management
import comfy.sd
import folder_paths
from comfy.model_patcher import ModelPatcher

from ...encode.prompts.lines import prompts_in
from ...errors import GGUFError, brief, some
from ...quantize import running
from ...quantize.write import Options, quantize
from ...storage.sizes import size_text
from .. import host
from ..progress import NodeProgress
from . import merged, unsaved
from .diffusion_model import diffusion_model_of
from .encoders import encoders_of

# For the GPU's work on one weight, and for calibration's batch and Hessian.
_WORKING_BYTES, _CALIBRATION_BYTES = 1 << 30, 5 << 30
_STEPS = 1000


def _next_path(prefix: str, label: str) -> str:
    """Return the next free path in the output folder, numbered as the stock save nodes do."""
    try:
        output = folder_paths.get_output_directory()
        folder, stem, counter, *_ = folder_paths.get_save_image_path(f"{prefix}_{label}", output)
    except Exception as error:  # ComfyUI raises no narrower class for a path that leads outside.
        found = f"nothing can be saved under this name ({brief(error, 80)})"
        raise GGUFError(brief(prefix), found, "Give a name inside the output folder.") from error
    return os.path.join(folder, f"{stem}_{counter:05}_.gguf")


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
    parts = []
    if model is not None:
        parts.append((mix, diffusion_model_of(model), unsaved.settings_of(model)))
    if clip is not None:
        settings = unsaved.settings_of(clip.patcher, clip)
        parts += [(f"{each.path}_{mix}", each, settings) for each in encoders_of(clip)]
    bar, lines = NodeProgress(_STEPS), []
    total, done = sum(part.size for _, part, _ in parts), 0

    def progress(share: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.move_to(int(_STEPS * (done + share * part.size) / total))

    for label, part, settings in parts:
        path = _next_path(prefix, label)
        used = prompts if running.can_run(part) else []
        quantize(part, path, Options(mix, prompts=used, device=device), progress)
        done += part.size
        name = os.path.relpath(path, folder_paths.get_output_directory())
        how = "" if not prompts else ", calibrated" if used else ", which cannot be calibrated"
        how += f", without the settings {some(settings, 8)}" if settings else ""
        lines.append(f"{name}, {size_text(os.path.getsize(path))}{how}")
    return "\n".join(lines)
