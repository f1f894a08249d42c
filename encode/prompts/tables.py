"""One column of a CSV or TSV file, as the `csv` module reads it.

Three things decide what a table says: its delimiter, whether quotation marks enclose cells, and
whether its first row is a heading. Each is taken from an option, or from the file if that leaves no
doubt. Otherwise the file is refused.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...errors import GGUFError, brief, some
from .prompt import Prompt, is_file_name, read_text

# Excel takes a semicolon where the comma is the decimal point.
_DELIMITERS = ",;\t|"
# For a table of one column, in which all of those are text. No prompt has this character.
_NO_DELIMITER = "\x1f"

_EXCELS_HINT = re.compile(r'"?sep=(.)"?$', re.MULTILINE)
_QUOTED = re.compile(r'"[^"]*"')
_HEADING_WORD = re.compile(r"caption|prompt|text|descr|tags|label|title", re.IGNORECASE)

_IF_A_LIST = "If each line is one prompt, change its ending to .txt."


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


class _Row(NamedTuple):
    line: int
    cells: list[str]


def _rows(text: str, delimiter: str, is_quoted: bool, strict: bool = True) -> Iterator[_Row]:
    """Yield the rows that are not blank, each with the line that it starts on."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            # Files that were joined have a byte order mark where the next one began.
            cells = [cell.removeprefix("\ufeff").strip() for cell in cells]
            if any(cells):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line} is not CSV ({brief(error)})") from error


def _first_row(text: str, delimiter: str) -> list[str]:
    return next(_rows(text, delimiter, True, strict=False), _Row(0, [])).cells


def _places(cells: list[str], heading: str) -> list[int]:
    return [at for at, cell in enumerate(cells) if cell.casefold() == heading.strip().casefold()]


def _delimiter_in_doubt(path: str, line: str) -> GGUFError:
    found = f"its first row does not show which delimiter it has ({brief(line, 80)})"
    return GGUFError(path, found, f"Give --delimiter. {_IF_A_LIST}")


def _starts_with_a_file_name(line: str, delimiter: str) -> bool:
    name = line.partition(delimiter)[0]
    return is_file_name(name.strip()) and not set(name) & set(_DELIMITERS)


def _delimiter(path: str, text: str, column: str | None) -> str:
    """Return the one delimiter that the file's first row, or else its ending, shows."""
    line = next((each for each in text.split("\n") if each.strip(" " + _DELIMITERS)), "")
    bare = _QUOTED.sub("_", text[text.index(line) :]).partition("\n")[0]
    present = [each for each in _DELIMITERS if each in bare]
    is_tsv = path.lower().endswith(".tsv")
    if is_tsv and "\t" in present:
        return "\t"
    if column is not None and not column.isdecimal():
        naming = [d for d in (_NO_DELIMITER, *present) if _places(_first_row(text, d), column)]
        if len(naming) > 1:
            raise _delimiter_in_doubt(path, line)
        if naming:
            return "\t" if is_tsv and not present else naming[0]
    if is_tsv or not present:
        return "\t" if is_tsv else ","
    if column is not None and column.isdecimal():
        if after_a_file_name := [d for d in present if _starts_with_a_file_name(bare, d)]:
            return after_a_file_name[0]
        # Without a heading, a mark that a space follows may be a sentence's.
        if len(present) > 1 or f"{present[0]} " in bare:
            raise _delimiter_in_doubt(path, line)
    return present[0]


def _quoting_in_doubt(path: str, line: int) -> GGUFError:
    found = f"on line {line}, quotation marks may be text, or may enclose a cell"
    return GGUFError(path, found, "Give --quoting none if they are text, or else --quoting csv.")


def _is_table(rows: list[_Row]) -> bool:
    """Tell whether all rows have the same number of cells, and more than one."""
    widths = {len(row.cells) for row in rows}
    return len(widths) == 1 and widths != {1}


def _rows_of_csv(path: str, text: str, delimiter: str) -> list[_Row]:
    """Read quotation marks as enclosing cells, unless that joins lines which are whole rows."""
    quoted, plain = (list(_rows(text, delimiter, is_quoted)) for is_quoted in (True, False))
    if len(quoted) < len(plain) and _is_table(plain):
        joined = (row.line for row in quoted if "\n" in "".join(row.cells))
        raise _quoting_in_doubt(path, next(joined, 1))
    return quoted


def _rows_of_tsv(path: str, text: str) -> list[_Row]:
    """Read quotation marks as text, as data sets mean them, unless a spreadsheet wrote them."""
    plain = list(_rows(text, "\t", False))
    try:
        quoted = list(_rows(text, "\t", True))
    except csv.Error:
        return plain
    by_line = dict(plain)
    enclosed = [(r.line, c) for r in quoted for c in r.cells if c not in by_line.get(r.line, ())]
    if not enclosed or (len(quoted) < len(plain) and _is_table(plain)):
        return plain
    # No one types a doubled mark, marks around each heading, or half a row on a line.
    has_doubled_mark = any('"' in cell for _, cell in enclosed)
    has_enclosed_headings = _is_table(quoted) and not set(quoted[0].cells) & set(plain[0].cells)
    is_only_table = _is_table(quoted) and not _is_table(plain)
    joins_rows = any("\t" in cell and "\n" in cell for _, cell in enclosed)
    if not joins_rows and (has_doubled_mark or has_enclosed_headings or is_only_table):
        return quoted
    # A spreadsheet encloses only the cells that need it.
    if needed := [line for line, cell in enclosed if re.search('[",\t\n]', cell)]:
        raise _quoting_in_doubt(path, needed[0])
    return plain


def _read_rows(path: str, text: str, delimiter: str, quoting: str | None) -> list[_Row]:
    if quoting is not None:
        return list(_rows(text, delimiter, quoting == "csv"))
    return _rows_of_tsv(path, text) if delimiter == "\t" else _rows_of_csv(path, text, delimiter)


def _may_be_a_heading(cells: list[str], at: int) -> bool:
    words = cells[at].split()
    is_like_one = len(words) < 2 or (len(words) < 5 and bool(_HEADING_WORD.search(cells[at])))
    return is_like_one and not any(map(is_file_name, cells))


def _column(path: str, first: list[str], options: TableOptions) -> tuple[int, bool]:
    """Return the index of the prompts' column, and whether the first row is a heading."""
    column, shown = options.column, some(filter(None, first), 8)
    if column is None:
        if any(first[1:]):
            remedy = f"Give --column a heading, or a number if it has no headings. {_IF_A_LIST}"
            raise GGUFError(path, f"it has several columns ({shown})", remedy)
        if options.heading is None:
            found = f"its first row ({shown}) may be a heading or a prompt"
            raise GGUFError(path, found, "Give that heading as --column, or else --no-heading.")
        return 0, options.heading
    named = [] if options.heading is False else _places(first, column)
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
    if options.heading is None and _may_be_a_heading(first, at):
        found = f"its first row ({shown}) may be a heading"
        raise GGUFError(path, found, "Give --heading if it is one, or else --no-heading.")
    return at, bool(options.heading)


def _prompt(row: _Row, at: int, width: int, used: int) -> Prompt:
    """Return a row's prompt. The row must have `width` cells, and none filled past `used`."""
    source = f"line {row.line}"
    if len(row.cells) != width:
        return Prompt("", source, f"it has {len(row.cells)} cells, and the first row {width}")
    if any(row.cells[used:]):
        return Prompt("", source, "it has a cell past the last heading")
    return Prompt(row.cells[at], source, "" if row.cells[at] else "its cell is empty")


def read_table(path: str, options: TableOptions) -> list[Prompt]:
    text, delimiter = read_text(path), options.delimiter
    if hint := _EXCELS_HINT.match(text):
        text, delimiter = text[hint.end() :], delimiter or hint[1]
    try:
        delimiter = delimiter or _delimiter(path, text, options.column)
        rows = _read_rows(path, text, delimiter, options.quoting)
    except csv.Error as error:
        remedy = f"Mend its quotes, or give --quoting none if they are text. {_IF_A_LIST}"
        raise GGUFError(path, str(error), remedy) from error
    if not rows:
        return []
    first = rows[0].cells
    at, has_heading = _column(path, first, options)
    used = len(first)
    if has_heading or options.column is None:
        # Excel also writes the empty columns that were once formatted.
        used = 1 + max(at, *(place for place, cell in enumerate(first) if cell))
    # Files that were joined repeat their heading.
    rows = [row for row in rows if not (has_heading and row.cells == first)]
    return [_prompt(row, at, len(first), used) for row in rows]
