"""Cuts a CSV or TSV file into rows and cells with the `csv` module.

The delimiter, and whether quotation marks enclose cells, are each taken from an option, or from the
file if that leaves no doubt. Otherwise the file is refused.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...errors import GGUFError, brief
from .prompt import is_file_name, read_text

# Excel takes a semicolon where the comma is the decimal point.
_DELIMITERS = ",;\t|"
# For a table of one column, in which all of those are text. No prompt has this character.
_NO_DELIMITER = "\x1f"
_EXCELS_HINT = re.compile(r'"?sep=(.)"?$', re.MULTILINE)
_QUOTED = re.compile(r'"[^"]*"')
IF_A_LIST = "If each line is one prompt, change its ending to .txt."


class TableRow(NamedTuple):
    line: int
    cells: list[str]


def _rows(text: str, delimiter: str, is_quoted: bool, strict: bool = True) -> Iterator[TableRow]:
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
                yield TableRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line} is not CSV ({brief(error)})") from error


def _first_row(text: str, delimiter: str) -> list[str]:
    return next(_rows(text, delimiter, True, strict=False), TableRow(0, [])).cells


def places(cells: list[str], heading: str) -> list[int]:
    """Return the columns that have this heading, in upper or lower case."""
    return [at for at, cell in enumerate(cells) if cell.casefold() == heading.strip().casefold()]


def _delimiter_in_doubt(path: str, line: str) -> GGUFError:
    found = f"its first row does not show which delimiter it has ({brief(line, 80)})"
    return GGUFError(path, found, f"Give --delimiter. {IF_A_LIST}")


def starts_with_a_file_name(line: str) -> bool:
    """Tell whether a file name comes before the first of the line's possible delimiters."""
    return is_file_name(re.split(f"[{_DELIMITERS}]", line, maxsplit=1)[0].strip())


def _delimiter(path: str, text: str, column: str | None) -> str:
    """Return the one delimiter that the file's first row, or else its ending, shows."""
    line = next((each for each in text.split("\n") if each.strip(" " + _DELIMITERS)), "")
    bare = _QUOTED.sub("_", text[text.index(line) :]).partition("\n")[0]
    present = [each for each in _DELIMITERS if each in bare]
    is_tsv = path.lower().endswith(".tsv")
    if is_tsv and "\t" in present:
        return "\t"
    if column is not None and not column.isdecimal():
        naming = [d for d in (_NO_DELIMITER, *present) if places(_first_row(text, d), column)]
        if len(naming) > 1:
            raise _delimiter_in_doubt(path, line)
        if naming:
            return "\t" if is_tsv and not present else naming[0]
    if is_tsv or not present:
        return "\t" if is_tsv else ","
    if column is not None and column.isdecimal():
        if starts_with_a_file_name(bare):
            return min(present, key=bare.index)
        # Without a heading, a mark that a space follows may be a sentence's.
        if len(present) > 1 or f"{present[0]} " in bare:
            raise _delimiter_in_doubt(path, line)
    return present[0]


def _quoting_in_doubt(path: str, line: int) -> GGUFError:
    found = f"on line {line}, quotation marks may be text, or may enclose a cell"
    return GGUFError(path, found, "Give --quoting none if they are text, or else --quoting csv.")


def _is_table(rows: list[TableRow]) -> bool:
    """Tell whether all rows have the same number of cells, and more than one."""
    widths = {len(row.cells) for row in rows}
    return len(widths) == 1 and widths != {1}


def _rows_of_csv(path: str, text: str, delimiter: str) -> list[TableRow]:
    """Read quotation marks as enclosing cells, unless that joins lines which are whole rows."""
    quoted, plain = (list(_rows(text, delimiter, is_quoted)) for is_quoted in (True, False))
    if len(quoted) < len(plain) and _is_table(plain):
        joined = (row.line for row in quoted if "\n" in "".join(row.cells))
        raise _quoting_in_doubt(path, next(joined, 1))
    return quoted


def _rows_of_tsv(path: str, text: str) -> list[TableRow]:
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


def read_rows(
    path: str, column: str | None, delimiter: str | None, quoting: str | None
) -> list[TableRow]:
    """Return a table's rows. The other arguments are the options of those names."""
    text = read_text(path)
    if hint := _EXCELS_HINT.match(text):
        text, delimiter = text[hint.end() :], delimiter or hint[1]
    try:
        delimiter = delimiter or _delimiter(path, text, column)
        if quoting is not None:
            return list(_rows(text, delimiter, quoting == "csv"))
        if delimiter == "\t":
            return _rows_of_tsv(path, text)
        return _rows_of_csv(path, text, delimiter)
    except csv.Error as error:
        remedy = f"Mend its quotes, or give --quoting none if they are text. {IF_A_LIST}"
        raise GGUFError(path, str(error), remedy) from error
