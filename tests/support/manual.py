"""Reads the pages of the manual."""

import re

from .pack import ROOT

PAGES = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "web/docs/*.md")
    for path in ROOT.glob(pattern)
)

_LINK = re.compile(r"\[([^]]*)\]\(([^)]*)\)")


def read(path):
    return (ROOT / path).read_text("utf-8")


def rows(path):
    """Return the cells of a page's tables, with each link as its text."""
    text = _LINK.sub(r"\1", read(path))
    return [
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in text.splitlines()
        if line.startswith("| ")
    ]


def _without_code_blocks(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page)


def local_links(page):
    """Return the targets of the links and images in a page's text, but for those on the web."""
    prose = re.sub(r"`[^`\n]*`", "", _without_code_blocks(page))
    return [target for _, target in _LINK.findall(prose) if "://" not in target]


def anchors(page):
    """Return the anchors that GitHub gives the headings in a page's text."""
    found = []
    for heading in re.findall(r"(?m)^#{1,6} +(.*?) *$", _without_code_blocks(page)):
        slug = re.sub(r"[^\w\- ]", "", _LINK.sub(r"\1", heading).lower()).replace(" ", "-")
        anchor, repeats = slug, 0
        while anchor in found:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        found.append(anchor)
    return found
