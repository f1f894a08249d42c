"""A VAE or a ControlNet, which is written under the names that it came with, without a prefix."""

from __future__ import annotations

from collections.abc import Collection

from ...container import GGUFMetadata
from ...errors import GGUFError, some
from ...families import controlnet_names
from ...families.detect import FileKind
from ...families.vae_names import vae_prefix
from ..metadata import notes_on_metadata, of_diffusion_model
from ..model import Model, Weight

COMPANIONS = (FileKind.VAE, FileKind.CONTROLNET)


def companion_prefix(kind: FileKind, names: Collection[str]) -> str | None:
    return vae_prefix(names) if kind == FileKind.VAE else controlnet_names.controlnet_prefix(names)


def require_loadable(path: str, kind: FileKind, names: Collection[str]) -> None:
    if kind == FileKind.CONTROLNET:
        controlnet_names.refuse_differences(path, names)
        if companion_prefix(kind, names) is None:
            raise controlnet_names.undetected_controlnet(path)
    elif companion_prefix(kind, names) is None:
        found = f"ComfyUI would not detect a VAE by its tensors, such as {some(names, 2)}"
        raise GGUFError(path, found, "Use the VAE's single file that was made for ComfyUI.")


def companion_model(
    file: GGUFMetadata, kind: FileKind, names: Collection[str], weights: dict[str, Weight]
) -> Model:
    """Return the model of `weights`, from a file with this metadata and these tensor names."""
    metadata = {"general.architecture": kind.value.lower()} | of_diffusion_model(file.metadata)
    if kind == FileKind.CONTROLNET and controlnet_names.pools_globally(file):
        metadata |= {controlnet_names.POOLING_KEY: True}
    notes = notes_on_metadata(file.metadata, metadata)
    prefix = companion_prefix(kind, names) or ""
    if rest := [name for name in names if not name.startswith(prefix)]:
        notes += (f"only the {kind.value} is written, without {some(rest)}.",)
    return Model(file.path, kind, metadata, weights, notes=notes)
