"""A report as the lines that `lazygguf inspect` and Inspect GGUF show."""

from __future__ import annotations

from ..errors import brief, printable, some
from ..storage.sizes import in_thousands, size_text
from .report import Report, ReportedClipType, ReportedTokenizer

# A label and its lines. A label without any is left out.
Rows = dict[str, str | list[str] | None]


def _use_text(use: ReportedClipType, usual_node: str | None) -> str:
    text = f"{', '.join(use.types) or 'any'} for {use.models}"
    return text if use.node == usual_node else f"{text} ({use.node})"


def _tokenizer_text(tokenizer: ReportedTokenizer | None) -> str:
    if tokenizer is None:
        return "none"
    pre_tokenizer = f" ({tokenizer.split_rules})" if tokenizer.split_rules else ""
    return f"{brief(tokenizer.kind)}{brief(pre_tokenizer)}, {tokenizer.tokens:,} tokens"


def rows_of(report: Report) -> Rows:
    """Return the report's rows in the order in which they are shown.

    The rows that only ComfyUI can fill are there too, so that they have their places.
    """
    parameters = in_thousands(report.parameters, ("", "thousand", "million", "billion"))
    shares = [f"{size_text(size)} as {qtype}" for qtype, size in report.bytes_by_type.items()]
    if_none_is_missing = "nothing" if report.missing_is_checked else "not checked"
    return {
        "File": f"{report.file} ({report.parts} parts)" if report.parts > 1 else report.file,
        "Name": report.name and brief(report.name),
        "Holds": f"{report.contents}, {report.family}" if report.family else report.contents,
        "Architecture": brief(report.architecture or "not tagged"),
        "Loads": report.node and "not checked. Inspect GGUF, in ComfyUI, tries it.",
        "Damage": None,
        "Folder": report.folder,
        "Node": report.node,
        "Encoder": None,
        "Type": [_use_text(use, report.node) for use in report.uses],
        "VAE": None,
        "Parameters": f"{parameters} in {report.tensors} tensors",
        "Size": [size_text(report.bytes), *shares],
        "Memory": f"about {size_text(report.memory)} for its weights" if report.memory else None,
        "Tokenizer": _tokenizer_text(report.tokenizer),
        "Projector": report.projector,
        "Missing": some(report.missing, 6) or if_none_is_missing,
        "Note": report.notes,
    }


def rows_as_text(rows: Rows) -> str:
    text = []
    for label, value in rows.items():
        lines = [value] if isinstance(value, str) else value or []
        for number, line in enumerate(lines):
            heading = "" if number else f"{label}:"
            text.append(f"{heading:<14}{printable(line)}")
    return "\n".join(text)


def report_as_text(report: Report) -> str:
    return rows_as_text(rows_of(report))
