"""Reads the files that were chosen in a CLIP loader, each into a state dict."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import comfy.sd
import comfy.utils
from torch import Tensor

from ...container import is_gguf_name, part_paths, read_gguf
from ...errors import DOWNLOAD_AGAIN, GGUFError, brief, naming_lack_of_memory
from ...families import FAMILIES
from ...families.clip_types import ClipTypeEntry, clip_types_of
from ...families.configs import TIED_KEY
from ...families.detect import (
    FileKind,
    IdentifiedFile,
    identify,
    kind_by_names,
    misplaced,
    require_text_encoder,
)
from ...families.mmproj import AUTO, NONE, Mmproj, choose_mmproj, read_projector
from ...families.schema import Family
from ...quant.tensor import StateDict
from ...storage.fingerprints import Stamps, stamps
from ...vocab.tokenizer_files import TokenizerFile
from ...weights.text_encoder import read_text_encoder, read_tower
from .. import host
from ..loading.comfy_quants import require_formats
from ..loading.reporting import LoadProgress, wrap_errors
from ..patching.memory import as_loaded_by_comfyui


class EncoderFiles(NamedTuple):
    """The paths of all parts of an encoder and its projector, with their stamps before the read."""

    encoder: list[str]
    projector: list[str]
    stamps: Stamps

    @classmethod
    def of(cls, path: str, mmproj: Mmproj | None = None) -> EncoderFiles:
        encoder, projector = part_paths(path), part_paths(mmproj.file.path) if mmproj else []
        return cls(encoder, projector, stamps([*encoder, *projector]))


class EncoderStateDict(dict[str, Tensor]):
    """One file's state dict, with what the file was identified as.

    encoder: None for a safetensors file.
    family: None for that too, and for a GGUF file that kept its original names.
    mmproj: the projector chosen for it. Its tower is in the dict if ComfyUI can run it.
    files: None if the weights are not just those of the files.
    as_read: a copy, from before another pack was handed this.
    """

    def __init__(
        self,
        path: str,
        weights: StateDict,
        encoder: IdentifiedFile | None = None,
        mmproj: Mmproj | None = None,
        files: EncoderFiles | None = None,
    ) -> None:
        super().__init__(weights)
        self.path, self.encoder, self.mmproj, self.files = path, encoder, mmproj, files
        self.family = encoder.family if encoder else None
        self.as_read: StateDict = {}

    def forget_files_if_altered(self) -> None:
        as_read, self.as_read = self.as_read, {}
        if as_read.keys() != self.keys() or any(as_read[key] is not self[key] for key in self):
            self.files = None

    @cached_property
    def te_model(self) -> str:
        """The name of the `comfy.sd.TEModel` that ComfyUI detects in the keys, or "" for none."""
        detected = comfy.sd.detect_te_model(self)
        return detected.name if detected else ""

    def take_for(self, family: Family) -> None:
        """Change the family, after a fix has changed the keys by which ComfyUI knows the model."""
        self.family = family
        vars(self).pop("te_model", None)

    @property
    def clip_types(self) -> list[ClipTypeEntry]:
        """The CLIP type entries that are known to go with the file."""
        if self.encoder is None or self.family is None:
            return []
        return clip_types_of(self.family, self.encoder.file)

    @property
    def is_untied(self) -> bool:
        """Whether the model has an output head of its own, be it in the file or not."""
        if any(self.te_model in family.untied_te_models for family in FAMILIES):
            return True
        return self.encoder is not None and not self.encoder.file.get(TIED_KEY, True)

    def require(self, tokenizer: TokenizerFile) -> None:
        if tokenizer.key not in self:
            found = f"the file holds no tokenizer, and ComfyUI needs its {tokenizer.key}"
            raise GGUFError(self.path, found, "Use a file that includes the tokenizer.")

    def describe(self) -> str:
        holds = self.family.name if self.family else kind_by_names(self).value
        return f"{os.path.basename(self.path)} ({holds})"


def titles_of(state_dicts: Sequence[EncoderStateDict]) -> str:
    return " + ".join(state_dict.describe() for state_dict in state_dicts)


def paths_of(state_dicts: Sequence[EncoderStateDict]) -> list[str]:
    projectors = [each.mmproj.file.path for each in state_dicts if each.mmproj]
    return list(dict.fromkeys([*(each.path for each in state_dicts), *projectors]))


def _read_safetensors(path: str) -> EncoderStateDict:
    def explain(error: Exception) -> GGUFError:
        return GGUFError(path, "ComfyUI cannot read this file", DOWNLOAD_AGAIN, brief(error))

    host.SAFETENSORS.require()
    files = EncoderFiles.of(path)
    with wrap_errors(path, explain):
        weights, metadata = comfy.utils.load_torch_file(path, safe_load=True, return_metadata=True)
    # `comfy.sd.load_clip` skips this when given custom operations, and fp8 scales would be ignored.
    weights, _ = comfy.utils.convert_old_quants(weights, model_prefix="", metadata=metadata)
    return EncoderStateDict(path, weights, files=files)


def read_encoder(path: str, encoder: IdentifiedFile, mmproj: Mmproj | None) -> EncoderStateDict:
    with naming_lack_of_memory(path):
        tower = None
        if mmproj and mmproj.projector.in_comfyui:
            tower = read_tower(mmproj, pack=True)
            mmproj = mmproj if tower else None
        files = EncoderFiles.of(path, mmproj)
        weights = read_text_encoder(encoder, tower, pack=True)
        require_formats(path, weights)
        return EncoderStateDict(path, as_loaded_by_comfyui(weights, path), encoder, mmproj, files)


def read_state_dicts(paths: Sequence[str], mmproj: str = AUTO) -> list[EncoderStateDict]:
    """Return a state dict for each encoder among `paths`, with its projector's tower in it.

    `mmproj` is AUTO, NONE or a path. A projector among `paths` joins its encoder too.
    """
    host.require_loader(host.TEXT_ENCODERS)
    progress = LoadProgress(len(paths))
    files = {path: identify(read_gguf(path)) for path in paths if is_gguf_name(path)}
    projectors = {path: file for path, file in files.items() if file.kind == FileKind.PROJECTOR}
    if mmproj not in (AUTO, NONE):
        projectors = {mmproj: projectors.get(mmproj) or read_projector(mmproj), **projectors}
    unclaimed, state_dicts = list(projectors.values()), []
    for path in paths:
        if path not in files:
            state_dicts.append(_read_safetensors(path))
        elif path not in projectors:
            encoder = files[path]
            require_text_encoder(encoder)
            if unclaimed and encoder.family and encoder.family.projectors:
                chosen = choose_mmproj(encoder, unclaimed.pop(0))
            else:
                chosen = choose_mmproj(encoder, AUTO if mmproj == AUTO else NONE)
            state_dicts.append(read_encoder(path, encoder, chosen))
        progress.step()
    if unclaimed:
        path = unclaimed[0].file.path
        if not state_dicts:
            raise misplaced(path, FileKind.PROJECTOR, FileKind.ENCODER)
        others = ", ".join(state_dict.describe() for state_dict in state_dicts)
        found = f"this projector has no GGUF encoder to join among {others}"
        raise GGUFError(path, found, "Leave it out.")
    return state_dicts
