"""The licence and the base model that a Hugging Face folder's own model card gives."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ..container import Strings
from ..errors import brief, printable
from ..storage.inputs import InputFiles
from .model import Model

logger = logging.getLogger("lazygguf")

CARD = "README.md"
HUB = "https://huggingface.co/"
REPOSITORY = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_IN_THE_HUBS_CACHE = re.compile(r"models--(.+?)--(.+)")
_TEXTS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}


def repository_of(path: Path) -> str | None:
    """Return the repository that a path in Hugging Face's cache is of."""
    for folder in path.absolute().parents:
        if folder.name == "snapshots" and (
            match := _IN_THE_HUBS_CACHE.fullmatch(folder.parent.name)
        ):
            return f"{match[1]}/{match[2]}"
    return None


def _card_of(folder: Path) -> Path:
    """Return where a folder's card would be. A part of a diffusers pipeline has the pipeline's."""
    own, pipeline = folder / CARD, folder.absolute().parent
    is_a_part = not own.is_file() and (pipeline / "model_index.json").is_file()
    return pipeline / CARD if is_a_part else own


def _front_matter(card: Path) -> dict[str, Any]:
    try:
        match = _FRONT_MATTER.match(card.read_text("utf-8-sig"))
        # With this loader every value is text, so Norwegian's `no` is not False.
        fields = yaml.load(match[1], yaml.BaseLoader) if match else None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        message = "lazygguf: %s cannot be read (%s), so give its licence with --metadata."
        logger.warning(message, printable(str(card)), brief(" ".join(str(error).split()), 80))
        return {}
    return fields if isinstance(fields, dict) else {}


def _texts(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    texts = [each for each in values if isinstance(each, str) and each.isprintable()]
    return [text for text in texts if text not in ("", "null", "~")]


def base_model_keys(repositories: list[str]) -> dict[str, Any]:
    """Return the keys by which llama.cpp's converter records base models."""
    keys: dict[str, Any] = {"general.base_model.count": len(repositories)} if repositories else {}
    for number, repository in enumerate(repositories):
        keys[f"general.base_model.{number}.name"] = repository.rpartition("/")[2]
        if REPOSITORY.fullmatch(repository):
            keys[f"general.base_model.{number}.repo_url"] = HUB + repository
    return keys


def described_by_its_card(model: Model, source: Path, folder: Path | None) -> Model:
    """Add what the source's card says, where the model's own metadata says nothing.

    The base of a quant is the source itself. Only if that is unknown is it the card's base model.
    """
    card = _card_of(folder) if folder else source / CARD
    fields = _front_matter(card) if card.is_file() else {}
    keys: dict[str, Any] = {
        key: ",".join(texts) for name, key in _TEXTS.items() if (texts := _texts(fields.get(name)))
    }
    for name, key in (("tags", "general.tags"), ("language", "general.languages")):
        if texts := _texts(fields.get(name)):
            keys[key] = Strings.of([text.encode() for text in texts])
    # A trainer may have put a local path there.
    bases = _texts(repository_of(source) or fields.get("base_model"))
    keys |= base_model_keys([b for b in bases if REPOSITORY.fullmatch(b) and b[0] != "."])
    missing = {key: value for key, value in keys.items() if key not in model.metadata}
    return replace(model, metadata=model.metadata | missing).also_from(InputFiles.named([card]))
