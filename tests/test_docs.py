"""The docs and the packaging agree with the code."""

import re

import pytest

from lazygguf.container import limits
from lazygguf.families import FAMILIES
from lazygguf.families.uses import DUAL, USES
from support.pack import ROOT


def read(path):
    return (ROOT / path).read_text("utf-8")


def rows(path):
    return [
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in read(path).splitlines()
        if line.startswith("| ")
    ]


def test_the_models_table_is_the_family_table():
    def cells(use):
        types = ", ".join(f"`{name}`" for name in use.types) or "any"
        projector = "for images" if use.family.projectors and use.sees else "no"
        return [use.models, use.encoder, types + " (dual)" * (use.node == DUAL), projector]

    documented = rows("docs/models.md")[1:]
    assert [row[:4] for row in documented if "original names" not in row[1]] == list(
        map(cells, USES)
    )
    assert all(row[4] for row in documented)
    assert {use.family.name for use in USES} == {family.name for family in FAMILIES if family.host}


def test_every_limit_is_stated():
    stated = {
        row[-1].strip("`"): int(row[1].replace(",", ""))
        for row in rows("docs/troubleshooting.md")
        if row[-1][1:-1].isupper()
    }
    assert stated == {name: value for name, value in vars(limits).items() if name.isupper()}


def test_both_lists_of_requirements_are_the_same():
    project = pytest.importorskip("tomllib").loads(read("pyproject.toml"))
    assert project["project"]["dependencies"] == read("requirements.txt").split()
    packages = {f"lazygguf.{path.parent.name}" for path in ROOT.glob("*/__init__.py")}
    assert set(project["tool"]["setuptools"]["packages"]) == {"lazygguf", *packages}


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
