"""How a family's record says which of ComfyUI's models use it, and under which loader `type`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .node_names import CLIP_LOADER, DUAL_CLIP_LOADER


class DiffusionModel(NamedTuple):
    """One of ComfyUI's diffusion models, listed in the CLIP type entry of its encoder.

    configs: matches the whole names of its classes in `comfy.supported_models`. A subclass does
        not count, because new models inherit from old ones that have other encoders.
    type: which of the entry's types it needs, if the entry has several.
    settings: entries of the detected `unet_config`, where models share a class.
    encoders: the files to load, where the entry's words do not fit. It may name the entry's
        `{encoder}` and `{beside}`.
    node: a loader for three or four files, which has no `type`, in place of the entry's.
    """

    configs: str
    name: str
    vae: str
    type: str = ""
    settings: Mapping[str, int] = {}
    encoders: str = ""
    node: str = ""


class ClipTypeEntry(NamedTuple):
    """One size of a family, as the encoder of some of ComfyUI's models.

    width: the encoder's embedding length, or that of each size.
    types: the loader's `type` for those models. It is empty if ComfyUI goes by the weights alone.
    beside: the dual loader's second file.
    uses_mmproj: whether ComfyUI runs the family's projector for them, if the family has one.
    also: the types of other models, which ComfyUI lets this encoder serve too.
    download: a Hugging Face repository with GGUF files of the encoder.
    diffusion_models: those for which Inspect GGUF and the sampler's error name this encoder.
    """

    models: str
    encoder: str
    width: int | tuple[int, ...]
    types: tuple[str, ...] = ()
    beside: str = ""
    uses_mmproj: bool = True
    also: tuple[str, ...] = ()
    download: str = ""
    diffusion_models: tuple[DiffusionModel, ...] = ()

    @property
    def widths(self) -> tuple[int, ...]:
        return self.width if isinstance(self.width, tuple) else (self.width,)

    @property
    def node(self) -> str:
        return DUAL_CLIP_LOADER if self.beside else CLIP_LOADER

    @property
    def files(self) -> str:
        """The encoder's name, with that of the file beside it."""
        return f"{self.encoder}, beside {self.beside}" if self.beside else self.encoder
