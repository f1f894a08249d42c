"""The docs and the packaging agree with the code."""

import importlib.metadata
import re
import subprocess
import sys

import pytest

from lazygguf.container import limits
from support.manual import read, rows
from support.pack import ROOT


def test_the_charts_are_drawn_from_the_tables(tmp_path):
    subprocess.run([sys.executable, ROOT / "benchmarks/chart.py", tmp_path], check=True)
    drawn = {path.name: path.read_text("utf-8") for path in tmp_path.iterdir()}
    assert drawn == {path.name: path.read_text("utf-8") for path in ROOT.glob("docs/*.svg")}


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
    found = [path for top in ROOT.glob("*/__init__.py") for path in top.parent.rglob(top.name)]
    packages = {".".join(["lazygguf", *path.parent.relative_to(ROOT).parts]) for path in found}
    assert set(project["tool"]["setuptools"]["packages"]) == {"lazygguf", *packages}


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_nothing_in_the_checkout_hides_a_library():
    """Python finds the files beside a script first. transformers imports `kernels`."""
    ours = {path.stem for path in (*ROOT.glob("*.py"), *ROOT.glob("benchmarks/*.py"))}
    ours |= {path.parent.name for path in ROOT.glob("*/__init__.py")}
    libraries = {"kernels", *sys.stdlib_module_names, *importlib.metadata.packages_distributions()}
    assert {name for name in ours & libraries if not name.startswith("__")} == set()
