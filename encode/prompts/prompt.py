"""A prompt with its source, and what the readers of all kinds of file share."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ...errors import GGUFError, StrPath

_MEDIA = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
_MEDIA |= {".jxl", ".heic", ".mp4", ".webm", ".mov", ".mkv", ".avi", ".wav", ".flac", ".mp3"}


class Prompt(NamedTuple):
    """A prompt's text, and where it came from.

    source: its line, its caption file or its number among the arguments.
    problem: why it could not be read or encoded, if so.
    """

    text: str
    source: str
    problem: str = ""


def group_by_text(prompts: Iterable[Prompt]) -> dict[str, list[Prompt]]:
    """Group the prompts that could be read by their text, in order of first appearance."""
    groups: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        if not prompt.problem:
            groups.setdefault(prompt.text, []).append(prompt)
    return groups


def read_text(path: StrPath) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise GGUFError(
            path, f"this is not UTF-8 text (byte {error.start})", "Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise GGUFError(path, "this is not UTF-8 text (it has zero bytes)", "Save it as UTF-8.")
    return text


def bad_prompt_error(path: str, prompt: Prompt) -> GGUFError:
    """Return the error for a prompt with a problem, where none may be left out."""
    return GGUFError(path, f"{prompt.source}: {prompt.problem}", "Mend it, or take it out.")


def is_file_name(text: str) -> bool:
    """Tell whether a text ends as the name of a picture, a video or a sound does."""
    return os.path.splitext(text)[1].lower() in _MEDIA
