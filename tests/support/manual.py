"""Reads the pages of the manual."""

import re

from .pack import ROOT


def read(path):
    return (ROOT / path).read_text("utf-8")


def rows(path):
    """The cells of a page's tables, with each link as its text."""
    text = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", read(path))
    return [
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in text.splitlines()
        if line.startswith("| ")
    ]
