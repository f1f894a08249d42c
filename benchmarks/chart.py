"""Draws each chart of the manual from the first table of its page: chart.py [FOLDER]"""

from __future__ import annotations

import math
import sys
from pathlib import Path

from common import ROOT, import_folder

import_folder("lazygguf", ROOT, run=False)

from lazygguf.quantize.comparison_text import svg, svg_text  # noqa: E402

DOCS = ROOT / "docs"

CHARTED = ("Load, s", "32 tokens, s", "256 tokens, s", "Peak RAM, GB")
COLOURS = {"lazygguf": "#1f6feb", "torch only": "#8bb6f5"}
OTHERS = "#8c959f"
PLOTTED = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K")

# These are in pixels.
NAMES_WIDTH, PANEL_WIDTH, LONGEST_BAR, ROW_HEIGHT, TOP = 110, 180, 125, 26, 34
PLOT_SIDE = 260


def first_table(page: str) -> tuple[list[str], list[list[str]]]:
    lines = page[page.index("\n| ") + 1 :].partition("\n\n")[0].splitlines()
    heading, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
    return heading, rows


def first_files_rows(page: str) -> list[dict[str, str]]:
    """A row that leaves the column `File` empty belongs to the file above it."""
    heading, rows = first_table(page)
    end = next(number for number, row in enumerate(rows) if number and row[0])
    return [dict(zip(heading, row, strict=True)) for row in rows[:end]]


def _panel(left: int, column: str, rows: list[dict[str, str]]) -> list[str]:
    shapes = [svg_text(left, TOP - 14, column, ' font-weight="bold"')]
    largest = max(float(row[column] or 0) for row in rows)
    for number, row in enumerate(rows):
        if row[column]:
            top, width = TOP + number * ROW_HEIGHT, LONGEST_BAR * float(row[column]) / largest
            place = f'x="{left}" y="{top}" width="{width:.1f}" height="{ROW_HEIGHT - 6}"'
            shapes.append(f'<rect {place} fill="{COLOURS.get(row["Run by"], OTHERS)}"/>')
            shapes.append(svg_text(left + width + 5, top + 15, row[column]))
    return shapes


def draw_performance(page: str) -> str:
    rows, shapes = first_files_rows(page), []
    for number, row in enumerate(rows):
        baseline = TOP + number * ROW_HEIGHT + 15
        shapes.append(svg_text(NAMES_WIDTH - 8, baseline, row["Run by"], ' text-anchor="end"'))
    for number, column in enumerate(CHARTED):
        shapes += _panel(NAMES_WIDTH + number * PANEL_WIDTH, column, rows)
    return svg(NAMES_WIDTH + PANEL_WIDTH * len(CHARTED), TOP + ROW_HEIGHT * len(rows) + 6, shapes)


def _scatter(left: int, title: str, rows: list[list[str]]) -> list[str]:
    """Each row is a type, its megabytes, and its error plain and calibrated."""
    smallest, largest = (f(float(row[1]) for row in rows) for f in (min, max))

    def x(megabytes: float) -> float:
        return left + 12 + (PLOT_SIDE - 60) * (megabytes - smallest) / (largest - smallest)

    def y(error: float) -> float:
        """On a logarithmic scale, from 0.5% to 100%."""
        return TOP + PLOT_SIDE * math.log(100 / error, 200)

    shapes = [svg_text(left, TOP - 14, title, ' font-weight="bold"')]
    for error in (1, 3, 10, 30, 100):
        shapes.append(f'<path d="M{left} {y(error):.0f}h{PLOT_SIDE - 10}" stroke="#d0d7de"/>')
        shapes.append(svg_text(left - 4, y(error) + 4, f"{error}%", ' text-anchor="end"'))
    for size in range(20 * math.ceil(smallest / 20), int(largest) + 1, 20):
        shapes.append(
            svg_text(x(size), TOP + PLOT_SIDE + 14, f"{size} MB", ' text-anchor="middle"')
        )
    for name, megabytes, *errors in rows:
        at = x(float(megabytes))
        for error, colour in zip(errors, (OTHERS, COLOURS["lazygguf"]), strict=True):
            if error:
                shapes.append(
                    f'<circle cx="{at:.0f}" cy="{y(float(error)):.0f}" r="4" fill="{colour}"/>'
                )
        shapes.append(svg_text(at + 6, y(float(errors[0])) - 4, name, ' font-size="11"'))
    return shapes


def draw_choosing(page: str) -> str:
    heading, rows = first_table(page)
    shapes, step = [], PLOT_SIDE + 40
    for number, at in enumerate(range(1, len(heading), 3)):
        of_model = [[row[0], *row[at : at + 3]] for row in rows if row[0] in PLOTTED]
        shapes += _scatter(45 + number * step, heading[at].removesuffix(", MB"), of_model)
    below = TOP + PLOT_SIDE + 40
    shapes.append(svg_text(45, below, "Plain", f' fill="{OTHERS}" font-weight="bold"'))
    blue = COLOURS["lazygguf"]
    shapes.append(svg_text(95, below, "Calibrated", f' fill="{blue}" font-weight="bold"'))
    return svg(len(heading) // 3 * step + 10, below + 12, shapes)


CHARTS = {"performance": draw_performance, "choosing": draw_choosing}

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else DOCS
    for name, draw in CHARTS.items():
        chart = draw((DOCS / f"{name}.md").read_text("utf-8"))
        (folder / f"{name}.svg").write_text(chart, "utf-8")
