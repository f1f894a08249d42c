"""The text encoders and the VAE that go with each of ComfyUI's diffusion models.

A model whose encoder is of one of the families is listed in that family's CLIP type entry.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from . import FAMILIES
from .clip_type_entry import ClipTypeEntry, DiffusionModel
from .node_names import CLIP_LOADER, DUAL_CLIP_LOADER


class RequiredFiles(NamedTuple):
    """What to load with a diffusion model. `configs` and `settings` are a `DiffusionModel`'s.

    type: the loader's `type`, or "" if it makes no difference.
    """

    configs: str
    model: str
    encoder: str
    type: str
    vae: str
    node: str = CLIP_LOADER
    settings: Mapping[str, int] = {}

    def matches(self, config_name: str, unet_config: Mapping[str, object]) -> bool:
        has_settings = all(unet_config.get(key) == value for key, value in self.settings.items())
        return has_settings and bool(re.fullmatch(self.configs, config_name))


def _from_entry(entry: ClipTypeEntry, model: DiffusionModel) -> RequiredFiles:
    encoders = model.encoders or ("{encoder} and {beside}" if entry.beside else "{encoder}")
    return RequiredFiles(
        model.configs,
        model.name,
        encoders.format(encoder=entry.encoder, beside=entry.beside),
        "" if model.node else model.type or " or ".join(entry.types),
        model.vae,
        model.node or entry.node,
        model.settings,
    )


# CLIP is no family, because its files keep their original names.
_WITH_ONLY_CLIP = (
    RequiredFiles("SD15(_instructpix2pix)?", "SD 1.5", "CLIP-L", "stable_diffusion", "SD 1.5's"),
    RequiredFiles("SD20", "SD 2", "CLIP-H", "stable_diffusion", "SD 1.5's"),
    RequiredFiles(
        "SDXL(_instructpix2pix)?|SSD1B",
        "SDXL",
        "CLIP-L and CLIP-G",
        "sdxl",
        "SDXL's",
        DUAL_CLIP_LOADER,
    ),
    RequiredFiles("SDXLRefiner", "SDXL refiner", "CLIP-G", "stable_diffusion", "SDXL's"),
)

REQUIRED_FILES = _WITH_ONLY_CLIP + tuple(
    _from_entry(entry, model)
    for family in FAMILIES
    for entry in family.clip_types
    for model in entry.diffusion_models
)


def required_files_of(config_name: str, unet_config: Mapping[str, object]) -> RequiredFiles | None:
    """Find a model by its config. Of those that share a class, the one with most settings wins."""
    matching = [each for each in REQUIRED_FILES if each.matches(config_name, unet_config)]
    return max(matching, key=lambda each: len(each.settings), default=None)
