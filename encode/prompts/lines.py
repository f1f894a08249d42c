"""Files with one prompt on each line: plain lists and JSON Lines."""

from __future__ import annotations

import json

from ...errors import GGUFError, brief, some
from .prompt import Prompt, read_text


def _lines(text: str) -> list[Prompt]:
    lines = enumerate(text.split("\n"), 1)
    return [Prompt(line.strip(), f"line {number}") for number, line in lines if line.strip()]


def prompts_in(text: str) -> list[str]:
    """Return the lines of a text that are not blank."""
    return [prompt.text for prompt in _lines(text)]


def read_list(path: str) -> list[Prompt]:
    """Read each line as a prompt, unless the file is a table, as Excel's "Text" files are."""
    prompts = _lines(read_text(path))
    if prompts and 2 * sum("\t" in prompt.text for prompt in prompts) > len(prompts):
        remedy = "End its name in .tsv and give --column, or take the tabs out."
        raise GGUFError(path, "its lines have columns, parted by tabs", remedy)
    return prompts


def _from_json(line: Prompt, column: str | None) -> Prompt:
    """Take the prompt out of a line of JSON Lines."""
    try:
        value = json.loads(line.text)
    except (ValueError, RecursionError):
        return line._replace(problem="this is not JSON")
    if isinstance(value, dict):
        if column not in value:
            wanted = "a --column" if column is None else f"the key '{brief(column)}'"
            return line._replace(problem=f"it lacks {wanted} (it has {some(value, 8)})")
        value = value[column]
    if not isinstance(value, str):
        return line._replace(problem=f"it holds {brief(json.dumps(value), 40)}, which is not text")
    if any("\ud800" <= character <= "\udfff" for character in value):
        return line._replace(problem="its text has half of a surrogate pair")
    return line._replace(text=value.strip())


def read_json_lines(path: str, column: str | None) -> list[Prompt]:
    prompts = [_from_json(line, column) for line in _lines(read_text(path))]
    if prompts and all(prompt.problem for prompt in prompts):
        found = f"no line has a prompt. On {prompts[0].source}, {prompts[0].problem}"
        raise GGUFError(
            path, found, "Each line must be a JSON object, and --column its text's key."
        )
    return prompts
