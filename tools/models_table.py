"""Writes the table of docs/models.md from the families' records: python tools/models_table.py"""

import importlib
import runpy
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/models.md"
START = "<!-- `python tools/models_table.py` writes this table from families/encoders/. -->\n"
END = "<!-- End of the generated table. -->\n"
HEADING = ("Your model", "The encoder file to get", "`type`", "Loader", "Projector")


def cells(family: Any, entry: Any) -> tuple[str, ...]:
    files = entry.files
    if entry.download:
        link = f"[{entry.encoder}](https://huggingface.co/{entry.download})"
        files = files.replace(entry.encoder, link, 1)
    types = ", ".join(f"`{name}`" for name in entry.types) or "any"
    projector = "for images" if family.projectors and entry.uses_mmproj else "no"
    return entry.models, files, types, "dual" if entry.beside else "single", projector


def table() -> str:
    """Return a row for each CLIP type entry, in the alphabetical order of the models."""
    families = importlib.import_module("lazygguf.families").FAMILIES
    rows = [cells(family, entry) for family in families for entry in family.clip_types]
    rows.sort(key=lambda row: (row[0].lower(), row[1]))
    lines = [f"| {' | '.join(row)} |\n" for row in (HEADING, *rows)]
    return "".join([lines[0], "|---" * len(HEADING) + "|\n", *lines[1:]])


def with_table(page: str) -> str:
    before, after = page[: page.index(START)], page[page.index(END) :]
    return f"{before}{START}\n{table()}\n{after}"


if __name__ == "__main__":
    # This imports the checkout as `lazygguf`, whichever copy is installed.
    runpy.run_path(str(ROOT / "tests/support/pack.py"))["import_pack"]()
    PAGE.write_text(with_table(PAGE.read_text("utf-8")), "utf-8", newline="\n")
