"""A release's README.md, in the form of a Hugging Face model card.

Text from the source stands only in YAML's strings and in code spans, where it is never markup.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from ...errors import VERSION, brief
from ...families.detect import DESTINATIONS, FileKind
from ...families.node_names import TITLES
from ...reports.report import inspect
from ...storage.sizes import size_text
from ..model import Model
from ..source_card import HUB, REPOSITORY
from .measuring import method_of
from .record import Entry

SUMS = "SHA256SUMS"

_LICENCE_KEYS = ("general.license", "modelspec.license", "license", "licence")
_IDENTIFIER = re.compile(r"[a-z0-9][a-z0-9.-]{0,63}")
_CALIBRATIONS = {
    "prompts": "on prompts, with GPTQ",
    "imatrix": "with an importance matrix",
    "": "no",
}


def _code(value: object) -> str:
    """Return one line of text as a code span, whatever it holds."""
    text = brief(" ".join(str(value).split()), 300)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _text(model: Model, *keys: str) -> str:
    values = (model.metadata.get(key) for key in keys)
    return next((value for value in values if isinstance(value, str) and value.strip()), "")


def _base_models(model: Model) -> list[str]:
    """Return each base model's repository on the hub, or else its name."""
    bases = []
    for number in range(min(model.hparams.get("general.base_model.count", 0), 100)):
        key = f"general.base_model.{number}."
        url = _text(model, key + "repo_url")
        is_on_the_hub = url.startswith(HUB)
        bases.append(url.removeprefix(HUB) if is_on_the_hub else _text(model, key + "name") or url)
    return list(filter(None, bases))


def _front_matter(model: Model) -> str:
    """Return the fields that the hub reads. It refuses a card with an unexpected value."""
    fields: dict[str, Any] = {}
    if licence := _text(model, *_LICENCE_KEYS).lower():
        fields["license"] = licence if _IDENTIFIER.fullmatch(licence) else "other"
    if _IDENTIFIER.fullmatch(name := _text(model, "general.license.name")):
        fields["license_name"] = name
    if re.fullmatch(r"https?://[\w./%#?=&~+-]+", link := _text(model, "general.license.link")):
        fields["license_link"] = link
    if bases := [base for base in _base_models(model) if REPOSITORY.fullmatch(base)]:
        fields["base_model"] = bases
    fields |= {"library_name": "gguf", "tags": ["gguf", "comfyui"]}
    return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---"


def _about(model: Model) -> Iterator[str]:
    if bases := _base_models(model):
        yield f"- Base model: {', '.join(map(_code, bases))}"
    licence = (
        _text(model, *_LICENCE_KEYS),
        *(_text(model, f"general.license.{k}") for k in ("name", "link")),
    )
    if any(licence):
        yield f"- Licence: {', '.join(_code(text) for text in licence if text)}"
    for title in ("author", "description"):
        if text := _text(model, f"general.{title}", f"modelspec.{title}"):
            yield f"- {title.capitalize()}: {_code(text)}"


def _table(entries: Sequence[Entry], titles: Sequence[str]) -> Iterator[str]:
    columns = ["File", "Type", "Calibrated", "Size", "Bits a weight", *titles]
    yield f"| {' | '.join(columns)} |"
    yield "|---" * 3 + "|--:" * (len(columns) - 3) + "|"
    for entry in entries:
        (first, *others), errors = entry.digests, entry.errors or {}
        cells = [_code(first) + (f" ({len(entry.digests)} parts)" if others else ""), entry.type]
        cells += [_CALIBRATIONS[entry.calibration], size_text(entry.nbytes), f"{entry.bits:.2f}"]
        cells += [f"{errors[title]:.2%}" if title in errors else "" for title in titles]
        yield f"| {' | '.join(cells)} |"


def _use(model: Model, folder: Path, entries: Sequence[Entry]) -> Iterator[str]:
    if (place := DESTINATIONS.get(model.kind)) is None:
        return
    yield f"Put one of the files in `{place.folder}`, and load it with **{TITLES[place.node]}**."
    if model.kind == FileKind.ENCODER:
        for use in inspect(folder / next(iter(entries[0].digests))).uses:
            types = " or ".join(map(_code, use.types))
            with_type = f", with the type {types}" if types else ""
            yield f"For {use.models}, use **{TITLES[use.node]}**{with_type}."
    if any(entry.is_projector for entry in entries):
        yield "For images, put the mmproj file beside it."
    if any(len(entry.digests) > 1 for entry in entries):
        yield "A file in parts needs all of them in that folder, and lazygguf's loader."
    yield f"`sha256sum --check --ignore-missing {SUMS}` checks a download."


def model_card(model: Model, name: str, folder: Path, entries: Sequence[Entry]) -> str:
    titles = list(dict.fromkeys(title for entry in entries for title in entry.errors or ()))
    blocks = [
        _front_matter(model),
        f"# {_code(name)} as GGUF",
        f"Quants of this {model.kind.value} for ComfyUI, made with lazygguf {VERSION}.",
        "\n".join(_about(model)),
        "## Files",
        "\n".join(_table(entries, titles)),
        "## How the errors were measured",
        "An error is the norm of the difference from the source model, over the source's norm.",
        "\n".join(f"- **{title}** is {method_of(title, model)}" for title in titles),
        "## In ComfyUI",
        "\n".join(f"- {line}" for line in _use(model, folder, entries)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def checksums(entries: Sequence[Entry]) -> str:
    """Return the lines that `sha256sum` would print."""
    return "".join(f"{digest}  {part}\n" for e in entries for part, digest in e.digests.items())
