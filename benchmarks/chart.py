"""Draws docs/performance.svg from the first file's rows in the table of docs/performance.md."""

from __future__ import annotations

from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"

CHARTED = ("Load, s", "32 tokens, s", "256 tokens, s", "Peak RAM, GB")
COLOURS = {"lazygguf": "#1f6feb", "torch only": "#8bb6f5"}
OTHERS = "#8c959f"

# These are in pixels.
NAMES_WIDTH, PANEL_WIDTH, LONGEST_BAR, ROW_HEIGHT, TOP = 110, 180, 125, 26, 34


def first_files_rows(page: str) -> list[dict[str, str]]:
    """A row that leaves the column `File` empty belongs to the file above it."""
    lines = [line for line in page.splitlines() if line.startswith("| ")]
    heading, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    end = next(number for number, row in enumerate(rows) if number and row[0])
    return [dict(zip(heading, row, strict=True)) for row in rows[:end]]


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{text}</text>'


def _panel(left: int, column: str, rows: list[dict[str, str]]) -> list[str]:
    shapes = [_text(left, TOP - 14, column, ' font-weight="bold"')]
    largest = max(float(row[column] or 0) for row in rows)
    for number, row in enumerate(rows):
        if row[column]:
            top, width = TOP + number * ROW_HEIGHT, LONGEST_BAR * float(row[column]) / largest
            place = f'x="{left}" y="{top}" width="{width:.1f}" height="{ROW_HEIGHT - 6}"'
            shapes.append(f'<rect {place} fill="{COLOURS.get(row["Run by"], OTHERS)}"/>')
            shapes.append(_text(left + width + 5, top + 15, row[column]))
    return shapes


def draw(page: str) -> str:
    rows = first_files_rows(page)
    width, height = NAMES_WIDTH + PANEL_WIDTH * len(CHARTED), TOP + ROW_HEIGHT * len(rows) + 6
    size, font = f'width="{width}" height="{height}"', 'font-family="sans-serif" font-size="13"'
    shapes = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>']
    shapes.append(f'<rect {size} fill="white"/>')
    for number, row in enumerate(rows):
        baseline = TOP + number * ROW_HEIGHT + 15
        shapes.append(_text(NAMES_WIDTH - 8, baseline, row["Run by"], ' text-anchor="end"'))
    for number, column in enumerate(CHARTED):
        shapes += _panel(NAMES_WIDTH + number * PANEL_WIDTH, column, rows)
    return "\n".join([*shapes, "</svg>\n"])


if __name__ == "__main__":
    chart = draw((DOCS / "performance.md").read_text("utf-8"))
    (DOCS / "performance.svg").write_text(chart, "utf-8")
