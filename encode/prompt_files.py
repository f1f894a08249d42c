"""Reads prompts from a text file, a CSV file, JSON Lines or a folder of captions."""

from __future__ import annotations

import csv
import io
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import GGUFError, StrPath, brief, printable, some

logger = logging.getLogger("lazygguf")

_CAPTIONS = {".txt", ".caption"}
_MEDIA = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
_MEDIA |= {".jxl", ".heic", ".mp4", ".webm", ".mov", ".mkv", ".avi", ".wav", ".flac", ".mp3"}

# Each line of these would be taken for a prompt, or they would be refused as not being UTF-8.
_OTHER_FORMATS = {
    ".json": "Save it as .jsonl, with one prompt or object on each line.",
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save it as CSV UTF-8."),
}

# Excel takes a semicolon where the comma is the decimal point.
_DELIMITERS = ",;\t"
# With one column, Excel quotes only its own delimiter, so the others are text. No prompt has this.
_NO_DELIMITER = "\x1f"


class Prompt(NamedTuple):
    """A prompt's text, and where it came from.

    source: its line, its caption file or its number among the arguments.
    problem: why it could not be read or encoded, if so.
    """

    text: str
    source: str
    problem: str = ""


Row = tuple[int, list[str]]


def group_by_text(prompts: Iterable[Prompt]) -> dict[str, list[Prompt]]:
    """Group the prompts that could be read by their text, in order of first appearance."""
    groups: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        if not prompt.problem:
            groups.setdefault(prompt.text, []).append(prompt)
    return groups


def _read_text(path: StrPath) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise GGUFError(
            path, f"this is not UTF-8 text (byte {error.start})", "Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise GGUFError(path, "this is not UTF-8 text (it has zero bytes)", "Save it as UTF-8.")
    return text


def _lines(text: str) -> list[Prompt]:
    lines = enumerate(text.split("\n"), 1)
    return [Prompt(line.strip(), f"line {number}") for number, line in lines if line.strip()]


def prompts_in(text: str) -> list[str]:
    """Return the lines of a text that are not blank."""
    return [prompt.text for prompt in _lines(text)]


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


def _json_lines(path: str, column: str | None) -> list[Prompt]:
    prompts = [_from_json(line, column) for line in _lines(_read_text(path))]
    if prompts and all(prompt.problem for prompt in prompts):
        found = f"no line has a prompt. On {prompts[0].source}, {prompts[0].problem}"
        raise GGUFError(
            path, found, "Each line must be a JSON object, and --column its text's key."
        )
    return prompts


def _rows(text: str, delimiter: str, strict: bool = False) -> Iterator[Row]:
    """Yield the CSV rows that are not blank, each with the line that it starts on."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, strict=strict), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line} is not CSV ({brief(error)})") from error


def _first_row(text: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(_rows(text, delimiter), (0, []))[1]]


def _is_table(text: str, delimiter: str) -> bool:
    """Tell whether the delimiter cuts all rows into the same number of columns.

    Prose is no table, and is known by the space that follows each delimiter.
    """
    width, is_prose = len(_first_row(text, delimiter)), True
    for _, cells in _rows(text, delimiter):
        if len(cells) != width:
            return False
        is_prose = is_prose and all(cell.startswith(" ") for cell in cells[1:])
    return not is_prose


def _cells(text: str, delimiter: str, at: int) -> Iterator[Prompt]:
    """Yield the cell in column `at` of each row as a prompt."""
    width = len(_first_row(text, delimiter))
    for line, cells in _rows(text, delimiter, strict=True):
        if len(cells) != width:
            problem = f"it has {len(cells)} cells, and the first row {width}"
            yield Prompt("", f"line {line}", problem)
        else:
            cell = cells[at].strip()
            yield Prompt(cell, f"line {line}", "" if cell else "its cell is empty")


def _only_column(path: str, text: str) -> list[Prompt]:
    """Read the prompts of a table with one column, and refuse a table with several.

    Empty columns do not count, because Excel writes those that were once formatted.
    """
    delimiter = next((each for each in _DELIMITERS if _is_table(text, each)), _NO_DELIMITER)
    if any("".join(cells[1:]).strip() for _, cells in _rows(text, delimiter)):
        found = f"it has several columns ({some(_first_row(text, delimiter), 8)})"
        remedy = "Give --column, or end its name in .txt if each line is one prompt."
        raise GGUFError(path, found, remedy)
    prompts = list(_cells(text, delimiter, 0))
    if prompts and len(prompts[0].text.split()) == 1:
        message = (
            "lazygguf: %s: '%s' is taken as a prompt. If it is a heading, give it as --column."
        )
        logger.warning(message, printable(path), brief(prompts[0].text))
    return prompts


def _column(path: str, text: str, column: str) -> list[Prompt]:
    """Read the prompts of the column with this heading, in upper or lower case.

    For a file without headings, `column` is a number.
    """
    delimiter = max(_NO_DELIMITER + _DELIMITERS, key=lambda each: len(_first_row(text, each)))
    for each in (delimiter, _NO_DELIMITER, *_DELIMITERS):
        headings = [heading.casefold() for heading in _first_row(text, each)]
        if headings.count(column.casefold()) > 1:
            found = f"several columns are called '{brief(column)}'"
            raise GGUFError(path, found, "Give each a heading of its own.")
        if column.casefold() in headings:
            return list(_cells(text, each, headings.index(column.casefold())))[1:]
    # Text that is not quoted may have more commas than the row has semicolons.
    delimiter = next((each for each in "\t;," if _is_table(text, each)), delimiter)
    headings = _first_row(text, delimiter)
    if column in map(str, range(1, len(headings) + 1)):
        return list(_cells(text, delimiter, int(column) - 1))
    found = f"it has no column '{brief(column)}'. Its first row is {some(headings, 8) or 'absent'}"
    remedy = "Give a heading from that row as --column, or a number if it has no headings."
    raise GGUFError(path, found, remedy)


def _table(path: str, column: str | None) -> list[Prompt]:
    text = re.sub(r"\Asep=.$", "", _read_text(path), flags=re.MULTILINE)  # A hint for Excel.
    try:
        return _only_column(path, text) if column is None else _column(path, text, column)
    except csv.Error as error:
        remedy = "Mend its quotes, or end its name in .txt if each line is one prompt."
        raise GGUFError(path, str(error), remedy) from error


def _caption(folder: str, name: Path) -> Prompt:
    try:
        return Prompt(_read_text(Path(folder, name)).strip(), name.as_posix())
    except GGUFError as error:
        return Prompt("", name.as_posix(), error.found)
    except OSError as error:
        return Prompt("", name.as_posix(), f"it cannot be read ({error.strerror})")


def _captions(folder: str) -> list[Prompt]:
    """Read each caption file of a folder as one prompt.

    If the folder has images, only a file that is named like one is a caption.
    """
    names = [path.relative_to(folder) for path in Path(folder).rglob("*") if not path.is_dir()]
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    names.sort(key=Path.as_posix)
    captions = [name for name in names if name.suffix.lower() in _CAPTIONS]
    if media := [name for name in names if name.suffix.lower() in _MEDIA]:
        # A caption is called cat.txt or cat.png.txt.
        stems = {*media, *(name.with_suffix("") for name in media)}
        strays = [name for name in captions if name.with_suffix("") not in stems]
        captions = [name for name in captions if name.with_suffix("") in stems]
        captioned = {name.with_suffix("") for name in captions}
        bare = [name for name in media if not {name, name.with_suffix("")} & captioned]
        for left_out, lack in ((strays, "image"), (bare, "caption")):
            if left_out:
                message = "lazygguf: %s: left out, with no %s: %s."
                logger.warning(message, printable(folder), lack, some(map(Path.as_posix, left_out)))
    return [_caption(folder, name) for name in captions]


def read_prompt_file(path: str, column: str | None = None) -> list[Prompt]:
    """Read a folder of captions, or a file of the kind that its name's ending says."""
    is_folder = os.path.isdir(path)
    ending = "" if is_folder else Path(path).suffix.lower()
    if ending in (".csv", ".tsv"):
        return _table(path, column)
    if ending in (".jsonl", ".ndjson"):
        return _json_lines(path, column)
    if ending in _OTHER_FORMATS:
        raise GGUFError(path, f"prompts are not read from {ending} files", _OTHER_FORMATS[ending])
    if column is not None:
        found = "--column is for a file whose name ends in .csv, .tsv or .jsonl"
        raise GGUFError(path, found, "Rename it, or leave --column out.")
    return _captions(path) if is_folder else _lines(_read_text(path))


def bad_prompt_error(path: str, prompt: Prompt) -> GGUFError:
    """Return the error for a prompt with a problem, where none may be left out."""
    return GGUFError(path, f"{prompt.source}: {prompt.problem}", "Mend it, or take it out.")


def read_prompts(path: str, column: str | None = None) -> list[str]:
    """Read the texts of a prompt file, and refuse it if any prompt cannot be read."""
    prompts = read_prompt_file(path, column)
    if bad := next((prompt for prompt in prompts if prompt.problem), None):
        raise bad_prompt_error(path, bad)
    return [prompt.text for prompt in prompts]
