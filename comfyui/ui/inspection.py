"""Inspect GGUF: the header's report, and what the loaders make of the file in this ComfyUI.

It has the loaders' own code build the model, so the two cannot disagree. That reads few weights
of a diffusion model or an encoder.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field

import comfy.model_management

from ...container import read_gguf
from ...errors import GGUFError
from ...families.clip_types import ClipTypeEntry, clip_types_of, type_names
from ...families.detect import DESTINATIONS, FileKind, IdentifiedFile, identify
from ...families.node_names import DUAL_CLIP_LOADER, TITLES
from ...reports import report_text
from ...reports.report import Report, describe_file, unknown_size_note
from ...reports.report_text import Rows
from ...storage.sizes import size_text
from ...weights.lora import has_llama_cpp_names
from .. import host
from ..diffusion import controlnet_loader, unet_loader, vae_loader
from ..diffusion.wrong_encoder import required_files_for
from ..patching import lora_loader
from ..text_encoders import model_fixes
from ..text_encoders.clip_loader import build_clip
from ..text_encoders.state_dicts import read_state_dicts
from ..text_encoders.type_advice import as_offered
from . import folders
from .editor import collecting_warnings

_ANY_TYPE = "stable_diffusion"
_NO_LOADER = "no. No node of lazygguf's loads this kind of file."
_DAMAGE_NOT_CHECKED = (
    "not checked. Inspect has not read the weights for damage. The command lazygguf verify does."
)
# Their loaders check every weight as they load.
_READ_WHOLE = (FileKind.VAE, FileKind.LORA)


@dataclass
class _Trial:
    """One load of a text encoder. It has either a refusal, or the rest."""

    refusal: GGUFError | None = None
    size: int = 0
    only_generates_text: bool = False
    warnings: list[str] = field(default_factory=list)


def _try_encoder(path: str, type_name: str) -> _Trial:
    try:
        with collecting_warnings() as warnings:
            clip = build_clip(read_state_dicts([path]), type_name, "cpu", is_trial=True)
    except GGUFError as refusal:
        return _Trial(refusal)
    return _Trial(None, clip.patcher.model_size(), model_fixes.only_generates_text(clip), warnings)


def _refuse(report: Report, refusal: GGUFError) -> Rows:
    report.recommend([])
    report.memory, report.missing_is_checked = None, False
    return {"Loads": f"no: {refusal.explanation}"}


def _accept(report: Report, size: int, warnings: list[str]) -> Rows:
    report.missing_is_checked = True
    report.notes += dict.fromkeys(warnings)
    room = host.REPORTS.attempt(lambda: int(comfy.model_management.minimum_inference_memory()))
    to_work_in = "" if room is None else f", and at least {size_text(room)} to work in"
    memory = [
        f"about {size_text(size)} for its weights{to_work_in}.",
        "Weights that do not fit on the GPU are sent to it as they run, which is slower.",
    ]
    return {"Loads": "yes", "Memory": memory}


def _as_diffusion_model(report: Report, identified: IdentifiedFile) -> Rows:
    with collecting_warnings() as warnings:
        patcher, report.missing = unet_loader.try_unet(identified)
    report.contents = FileKind.DIFFUSION.value
    report.node, report.folder = DESTINATIONS[FileKind.DIFFUSION]
    report.notes = []
    rows, known = _accept(report, patcher.model_size(), warnings), required_files_for(patcher.model)
    if known is None:
        report.family = type(patcher.model.model_config).__name__
        return rows | dict.fromkeys(("Encoder", "VAE"), "not known. The model's page names it.")
    report.family = known.model
    encoder = f"{known.encoder}, in {TITLES[known.node]}"
    return rows | {"Encoder": encoder, "Type": known.type, "VAE": known.vae}


def _as_vae(report: Report, identified: IdentifiedFile) -> Rows:
    with collecting_warnings() as warnings:
        vae, report.missing = vae_loader.build_vae(identified)
    report.family = type(vae.first_stage_model).__name__
    return _accept(report, vae.model_size(), warnings)


def _as_controlnet(report: Report, identified: IdentifiedFile) -> Rows:
    with collecting_warnings() as warnings:
        control, model, report.missing = controlnet_loader.build_controlnet(identified)
    report.family = type(model or control).__name__
    size = sum(weight.nbytes for weight in model.parameters()) if model else report.bytes
    return _accept(report, size, warnings)


def _as_lora(report: Report, identified: IdentifiedFile) -> Rows:
    lora_loader.read_lora(identified)
    is_llama_cpps = has_llama_cpp_names(identified.file)
    target = "a GGUF file of the text encoder" if is_llama_cpps else "the model"
    return {"Loads": f"with {target} that it was trained for. The loader checks that it fits."}


_TRIALS = {
    FileKind.DIFFUSION: _as_diffusion_model,
    FileKind.VAE: _as_vae,
    FileKind.CONTROLNET: _as_controlnet,
    FileKind.LORA: _as_lora,
}


def _try_each_entry(report: Report, path: str, entries: list[ClipTypeEntry]) -> list[_Trial]:
    """Load the file under each CLIP type entry, and leave in the report those that work.

    One of a dual loader's two files is tried alone.
    """
    working, trials = [], []
    for entry in entries:
        offered = as_offered(entry)
        trial = offered and _try_encoder(path, (*offered.types, _ANY_TYPE)[0])
        if offered is None or trial is None or trial.only_generates_text:
            report.notes.append(f"To use it for {entry.models}, update ComfyUI.")
            continue
        trials.append(trial)
        working += [] if trial.refusal else [offered]
    report.recommend(working)
    return trials


def _as_encoder(report: Report, encoder: IdentifiedFile) -> Rows:
    path, family = encoder.file.path, encoder.family
    trials = _try_each_entry(report, path, clip_types_of(family, encoder.file) if family else [])
    if not trials:
        # A newer ComfyUI may have more sizes than the records. Only UMT5 needs a type of its own.
        entries = filter(None, map(as_offered, family.clip_types)) if family else ()
        for type_name in (_ANY_TYPE, *(type_names(entries)[:2] if family else ["wan"])):
            trials.append(_try_encoder(path, type_name))
            if trials[-1].refusal is None:
                break
    if loaded := [trial for trial in trials if trial.refusal is None]:
        warnings = [text for trial in loaded for text in trial.warnings]
        return _accept(report, max(trial.size for trial in loaded), warnings)
    if family:  # The refusal says it.
        report.notes = [note for note in report.notes if note != unknown_size_note(family)]
    return _refuse(report, next(trial.refusal for trial in trials if trial.refusal))


def _is_only_a_second_file(encoder: IdentifiedFile) -> bool:
    """Tell whether a file is LTX-2's projection or ByT5, which ComfyUI cannot load alone."""
    try:
        (state_dict,) = read_state_dicts([encoder.file.path])
    except GGUFError:
        return False
    is_projection = model_fixes.is_ltx_projection(state_dict, "ltxv") and not state_dict.te_model
    return is_projection or state_dict.te_model.startswith("BYT5")


def _ask_the_loaders(report: Report, identified: IdentifiedFile) -> Rows:
    """Correct the report by a trial load, and return the rows that only ComfyUI can fill."""
    path, kind = identified.file.path, identified.kind
    if identified.family:
        return _as_encoder(report, identified)
    if kind == FileKind.PROJECTOR:
        return {"Loads": "with its encoder. Inspect that file to check the two together."}
    try:  # A kind without a trial of its own is guessed from tensor names, but ComfyUI decides.
        return _TRIALS.get(kind, _as_diffusion_model)(report, identified)
    except GGUFError as refusal:
        if kind in _TRIALS:
            return _refuse(report, refusal)
        if kind not in (FileKind.ENCODER, FileKind.UNKNOWN):
            return {"Loads": _NO_LOADER}
        if kind == FileKind.UNKNOWN:
            if _try_encoder(path, _ANY_TYPE).refusal:
                return _refuse(report, refusal)
            report.contents, report.notes = FileKind.ENCODER.value, []
            report.node, report.folder = DESTINATIONS[FileKind.ENCODER]
    if _is_only_a_second_file(identified):
        return {"Loads": f"not checked. It is only a second file for {TITLES[DUAL_CLIP_LOADER]}."}
    return _as_encoder(report, identified)


def _rows_on(path: str, found_in: list[str]) -> Rows:
    identified = identify(read_gguf(path))
    report = describe_file(identified)
    checked = _ask_the_loaders(report, identified)
    report.node = TITLES.get(report.node or "")
    for entry in report.uses:
        entry.node = TITLES[entry.node]
    rows = report_text.rows_of(report) | checked
    if report.folder and report.folder not in found_in:
        rows["Folder"] = f"wrong. Move it to {report.folder}, and press R to refresh the lists."
    if identified.kind not in _READ_WHOLE and not str(rows["Loads"]).startswith("no:"):
        rows["Damage"] = _DAMAGE_NOT_CHECKED
    return rows


def report_on_file(path: str, found_in: list[str]) -> str:
    """Return the text that Inspect GGUF shows for a file, be it unreadable.

    `found_in` has the folders through which ComfyUI reaches the file, as models/vae.
    """
    try:
        rows = _rows_on(path, found_in)
    except GGUFError as refusal:
        name = os.path.basename(path)
        is_of_this_file = os.path.basename(refusal.path) == name
        rows = {"File": name, "Loads": f"no: {refusal.explanation if is_of_this_file else refusal}"}
    rows["File"] = f"{rows['File']}, in {folders.place_of(path) or found_in[0]}"
    return report_text.rows_as_text(rows)
