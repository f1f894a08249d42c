"""Takes the prompts out of one column of a table, and never its heading."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...errors import GGUFError, brief, some
from .prompt import Prompt, is_file_name
from .table_rows import IF_A_LIST, TableRow, places, read_rows, starts_with_a_file_name

_NUMBER = re.compile(r"-?[0-9][0-9.,]*")
_HEADING_WORD = re.compile(r"caption|prompt|text|descr|tags|label|title", re.IGNORECASE)


class TableOptions(NamedTuple):
    """The command's options of these names. None leaves the matter to the file.

    column: a heading, or a number from 1.
    heading: whether the first row is one.
    quoting: "csv" if quotation marks enclose cells, or "none" if they are text.
    """

    column: str | None = None
    delimiter: str | None = None
    heading: bool | None = None
    quoting: str | None = None


def _is_name_or_number(cell: str) -> bool:
    return is_file_name(cell) or _NUMBER.fullmatch(cell) is not None


def _may_be_a_heading(rows: list[TableRow], at: int) -> bool:
    """Tell whether the first row is unlike the next, or its prompt is worded like a heading."""
    cells = rows[0].cells
    if any(map(is_file_name, cells)):
        return False
    pairs = zip(cells, rows[1].cells if rows[1:] else (), strict=False)
    if any(_is_name_or_number(below) and not _is_name_or_number(cell) for cell, below in pairs):
        return True
    words = cells[at].split()
    return len(words) < 2 or (len(words) < 5 and bool(_HEADING_WORD.search(cells[at])))


def _column(path: str, rows: list[TableRow], options: TableOptions) -> tuple[int, bool]:
    """Return the index of the prompts' column, and whether the first row is a heading."""
    first = rows[0].cells
    column, shown = options.column, some(filter(None, first), 8)
    if column is None:
        if any(first[1:]):
            remedy = f"Give --column a heading, or a number if it has no headings. {IF_A_LIST}"
            raise GGUFError(path, f"it has several columns ({shown})", remedy)
        if options.heading is None:
            found = f"its first row ({shown}) may be a heading or a prompt"
            raise GGUFError(path, found, "Give that heading as --column, or else --no-heading.")
        return 0, options.heading
    named = [] if options.heading is False else places(first, column)
    is_number = column in map(str, range(1, len(first) + 1))
    if named and (options.heading or not is_number):
        if len(named) > 1:
            found = f"several columns are called '{brief(column)}'"
            raise GGUFError(path, found, "Give --column its number, and --heading.")
        return named[0], True
    if not is_number:
        found = f"it has no column '{brief(column)}'. Its first row is {shown}"
        remedy = (
            "Give a heading from that row as --column, or a number if it has no headings. "
            "Take out any title above the headings, and give --delimiter if the row is cut wrongly."
        )
        raise GGUFError(path, found, remedy)
    at = int(column) - 1
    if options.heading is None and _may_be_a_heading(rows, at):
        found = f"its first row ({shown}) may be a heading"
        raise GGUFError(path, found, "Give --heading if it is one, or else --no-heading.")
    return at, bool(options.heading)


def _prompt(row: TableRow, at: int, width: int, used: int) -> Prompt:
    """Return a row's prompt. The row must have `width` cells, and none filled past `used`."""
    source = f"line {row.line}"
    if len(row.cells) != width:
        return Prompt("", source, f"it has {len(row.cells)} cells, and the first row {width}")
    if width == 1 and starts_with_a_file_name(row.cells[0]) and not is_file_name(row.cells[0]):
        return Prompt("", source, "it begins with a file name, as if it had several cells")
    if any(row.cells[used:]):
        return Prompt("", source, "it has a cell past the last heading")
    return Prompt(row.cells[at], source, "" if row.cells[at] else "its cell is empty")


def read_table(path: str, options: TableOptions) -> list[Prompt]:
    rows = read_rows(path, options.column, options.delimiter, options.quoting)
    if not rows:
        return []
    first = rows[0].cells
    at, has_heading = _column(path, rows, options)
    used = len(first)
    if has_heading or options.column is None:
        # Excel also writes the empty columns that were once formatted.
        used = 1 + max(at, *(place for place, cell in enumerate(first) if cell))
    # Files that were joined repeat their heading.
    rows = [row for row in rows if not (has_heading and row.cells == first)]
    return [_prompt(row, at, len(first), used) for row in rows]
