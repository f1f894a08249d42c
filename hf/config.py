"""Which families transformers runs: those whose record has an `hf_class`."""

from __future__ import annotations

from ..errors import GGUFError
from ..families import FAMILIES, Family
from ..families.detect import IdentifiedFile, require_text_encoder

SUPPORTED_FAMILIES = tuple(family for family in FAMILIES if family.hf_class)


def supported_family(encoder: IdentifiedFile) -> Family:
    """Return the file's family, or refuse a file that transformers cannot run."""
    require_text_encoder(encoder)
    family = encoder.family
    if family is None or family not in SUPPORTED_FAMILIES:
        found = f"encode does not run {family.name if family else 'files with original names'}"
        known = ", ".join(family.name for family in SUPPORTED_FAMILIES)
        raise GGUFError(encoder.file.path, found, f"It runs {known}. Load others in ComfyUI.")
    return family
