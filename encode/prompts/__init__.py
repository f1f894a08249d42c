"""Reads prompts from a text file, a table, JSON Lines or a folder of captions.

A file is read right or refused. Where it is in doubt, the message names the option that settles it.
"""

from __future__ import annotations

import os
from pathlib import Path

from ...errors import GGUFError
from .captions import read_captions
from .lines import read_json_lines, read_list
from .prompt import Prompt, bad_prompt_error, is_file_name
from .tables import TableOptions, read_table

_TABLES, _JSON_LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")

# Each line of these would be taken for a prompt, or they would be refused as not being UTF-8.
_OTHER_FORMATS = {
    ".json": "Save it as .jsonl, with one prompt or object on each line.",
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save it as CSV UTF-8."),
}

_NO_OPTIONS = TableOptions()


def _ending(path: str) -> str:
    """Return the ending that says what a file is. Notepad adds .txt to the one that is typed."""
    name = Path(Path(path).name.lower())
    typed = Path(name.stem).suffix
    if name.suffix == ".txt" and typed in (*_TABLES, *_JSON_LINES, *_OTHER_FORMATS):
        remedy = f"Take .txt off its name, or {typed} if each line is one prompt."
        raise GGUFError(path, f"its name ends in both {typed} and .txt", remedy)
    return name.suffix


def _without_file_names(path: str, cells: list[Prompt]) -> list[Prompt]:
    """Refuse a column of file names, and mark a single one among prompts as a problem."""
    texts = [cell.text for cell in cells if not cell.problem]
    if texts and all(map(is_file_name, texts)):
        remedy = "Give --column the one that has the prompts."
        raise GGUFError(path, "this column holds file names", remedy)
    return [
        cell._replace(problem="it holds a file name")
        if is_file_name(cell.text) and len(cell.text.split()) == 1
        else cell
        for cell in cells
    ]


def is_plain_list(path: str, options: TableOptions) -> bool:
    """Tell a list of prompts from a data set, which is a folder of captions or has columns."""
    return not os.path.isdir(path) and options.column is None and _ending(path) not in _TABLES


def read_prompt_file(path: str, options: TableOptions = _NO_OPTIONS) -> list[Prompt]:
    """Read a folder of captions, or a file of the kind that its name's ending says."""
    is_folder = os.path.isdir(path)
    ending = "" if is_folder else _ending(path)
    if ending in _TABLES:
        return _without_file_names(path, read_table(path, options))
    if ending in _OTHER_FORMATS:
        raise GGUFError(path, f"prompts are not read from {ending} files", _OTHER_FORMATS[ending])
    for name, value in options._asdict().items():
        if value is not None and not (name == "column" and ending in _JSON_LINES):
            endings = ".csv, .tsv or .jsonl" if name == "column" else ".csv or .tsv"
            found = f"--{name} is for a file whose name ends in {endings}"
            raise GGUFError(path, found, f"Rename it, or leave --{name} out.")
    if ending in _JSON_LINES:
        prompts = read_json_lines(path, options.column)
        return prompts if options.column is None else _without_file_names(path, prompts)
    return read_captions(path) if is_folder else read_list(path)


def read_prompts(path: str, options: TableOptions = _NO_OPTIONS) -> list[Prompt]:
    """Read a prompt file, and refuse it if any prompt cannot be read."""
    prompts = read_prompt_file(path, options)
    if bad := next((prompt for prompt in prompts if prompt.problem), None):
        raise bad_prompt_error(path, bad)
    return prompts


def files_of(path: str, prompts: list[Prompt]) -> list[str]:
    """Return the files that the prompts of `path` were read from."""
    if os.path.isdir(path):
        return [os.path.join(path, prompt.source) for prompt in prompts]
    return [path]
