"""Checks a file that is being written with the loaders' own checks, before it gets its name."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ..container import GGUFFile
from ..container.header import read_header
from ..damage.verify import certain_damage
from ..errors import GGUFError
from ..families import validate
from ..families.detect import identify

_WOULD_BE_REFUSED = "lazygguf would refuse a GGUF file of it"


def check_header(source: str, partials: Sequence[Path]) -> GGUFFile:
    """Read back the headers of a file's parts, which have no weights yet, as one header."""
    try:
        headers = [read_header(str(partial), has_weights=False) for partial in partials]
        tensors = {name: info for header in headers for name, info in header.tensors.items()}
        file = GGUFFile(str(partials[0]), headers[0].metadata, tensors)
        identified = identify(dataclasses.replace(file, path=source))
        if schema := identified.family or identified.projector:
            validate.check_tensors(schema, identified.file)
    except GGUFError as error:
        found = f"{_WOULD_BE_REFUSED}, because {error.found}"
        raise GGUFError(source, found, "Use a complete copy of the original model.") from error
    return file


def check_weights(source: str, written: GGUFFile) -> None:
    if finding := certain_damage(written):
        remedy = "If the source is an unfinished download, download it again. Else check its merge."
        raise GGUFError(source, f"{_WOULD_BE_REFUSED} as damaged: {finding.text}", remedy)
