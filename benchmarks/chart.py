"""Draw the chart of docs/choosing.md from that page's first table: chart.py [FOLDER]"""

from __future__ import annotations

import math
import sys
from pathlib import Path

from common import ROOT, import_folder

import_folder("lazygguf", ROOT, run=False)

from lazygguf.quantize.comparison_text import svg, svg_text  # noqa: E402

DOCS = ROOT / "docs"

PLAIN, CALIBRATED = "#8c959f", "#1f6feb"
PLOTTED = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K")

# These are in pixels.
TOP, PLOT_SIDE = 34, 260


def first_table(page: str) -> tuple[list[str], list[list[str]]]:
    lines = page[page.index("\n| ") + 1 :].partition("\n\n")[0].splitlines()
    heading, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
    return heading, rows


def _scatter(left: int, title: str, rows: list[list[str]]) -> list[str]:
    """Plot one model's errors against its sizes.

    Each row is a type, its megabytes, and its error plain and calibrated.
    """
    smallest, largest = (f(float(row[1]) for row in rows) for f in (min, max))

    def x(megabytes: float) -> float:
        return left + 12 + (PLOT_SIDE - 60) * (megabytes - smallest) / (largest - smallest)

    def y(error: float) -> float:
        """Place an error on a logarithmic scale from 0.5% to 100%."""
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
        for error, colour in zip(errors, (PLAIN, CALIBRATED), strict=True):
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
    shapes.append(svg_text(45, below, "Plain", f' fill="{PLAIN}" font-weight="bold"'))
    shapes.append(svg_text(95, below, "Calibrated", f' fill="{CALIBRATED}" font-weight="bold"'))
    return svg(len(heading) // 3 * step + 10, below + 12, shapes)


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else DOCS
    chart = draw_choosing((DOCS / "choosing.md").read_text("utf-8"))
    (folder / "choosing.svg").write_text(chart, "utf-8")
