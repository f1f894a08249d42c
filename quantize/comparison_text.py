"""A `Comparison` for people: as text, and as an SVG chart."""

from __future__ import annotations

import html
import os

from ..errors import brief, printable
from ..reports.report_text import rows_as_text
from ..storage.sizes import size_text
from .compare import Comparison

# These are in pixels.
_NAMES_WIDTH, _LONGEST_BAR, _LABELS_WIDTH, _ROW_HEIGHT = 280, 320, 220, 20


def _summary(result: Comparison) -> dict[str, str]:
    rows = {
        label: f"{os.path.basename(os.path.abspath(path))}, {size_text(nbytes)}"
        for label, path, nbytes in zip("AB", result.paths, result.nbytes, strict=True)
    }
    rows["Weights"] = f"{result.weight_error:.2%} error"
    if found := result.conditioning:
        worst = max(found.errors)
        rows["Conditioning"] = f"{found.error:.2%} error, the mean of {len(found.errors)} prompts"
        rows["Worst prompt"] = f"{worst:.2%}: {brief(found.prompts[found.errors.index(worst)], 50)}"
    for found in result.in_models:
        rows[f"In {found.model}"] = f"{found.error:.2%} error, as that model runs the encoder"
    return rows


def comparison_as_text(result: Comparison) -> str:
    table = [["Layer", "A", "", "B", "", "Error"]]
    for layer in result.layers:
        (types_a, types_b), (size_a, size_b) = (
            map(" ".join, layer.types),
            map(size_text, layer.nbytes),
        )
        table.append(
            [brief(layer.name, 60), types_a, size_a, types_b, size_b, f"{layer.error:.2%}"]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(f"{cell:{side}{n}}" for cell, side, n in zip(row, "<<><>>", widths, strict=True))
        for row in table
    ]
    return "\n".join([*lines, "", rows_as_text({**_summary(result), "Note": result.notes})])


def svg_text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{html.escape(printable(text))}</text>'


def svg(width: int, height: int, shapes: list[str]) -> str:
    size, font = f'width="{width}" height="{height}"', 'font-family="sans-serif" font-size="13"'
    start = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
        f'<rect {size} fill="white"/>',
    ]
    return "\n".join([*start, *shapes, "</svg>\n"])


def as_svg(result: Comparison) -> str:
    """Draw a bar for each layer's weight error, and for each prompt's conditioning error."""
    panels = {
        "Weight error": [
            (layer.name, layer.error, " ".join(layer.types[1])) for layer in result.layers
        ]
    }
    if found := result.conditioning:
        pairs = zip(found.prompts, found.errors, strict=True)
        panels["Conditioning error"] = [(prompt, error, "") for prompt, error in pairs]
    shapes, y = [], 0
    for label, text in _summary(result).items():
        y += _ROW_HEIGHT
        shapes.append(svg_text(10, y, f"{label}: {text}"))
    for title, bars in panels.items():
        y += 2 * _ROW_HEIGHT
        shapes.append(svg_text(_NAMES_WIDTH, y, title, ' font-weight="bold"'))
        largest = max(error for _, error, _ in bars) or 1
        for name, error, remark in bars:
            y, width = y + _ROW_HEIGHT, _LONGEST_BAR * error / largest
            place = f'x="{_NAMES_WIDTH}" y="{y - 12}" width="{width:.1f}" height="15"'
            shapes.append(svg_text(_NAMES_WIDTH - 8, y, brief(name, 36), ' text-anchor="end"'))
            shapes.append(f'<rect {place} fill="#1f6feb"/>')
            shapes.append(svg_text(_NAMES_WIDTH + width + 5, y, f"{error:.2%} {remark}"))
    return svg(_NAMES_WIDTH + _LONGEST_BAR + _LABELS_WIDTH, y + _ROW_HEIGHT, shapes)
