"""The docs and the packaging agree with the code."""

import importlib.metadata
import re
import subprocess
import sys

import pytest

from lazygguf import cli
from lazygguf.container import limits
from support import marks
from support.manual import PAGES, anchors, local_links, read, rows
from support.pack import ROOT

# The commands that docs/headless.md leaves to another page.
PAGE_OF_COMMAND = {
    "encode": "docs/encoding.md",
    "quantize": "docs/quantizing.md",
    "export": "docs/quantizing.md",
    "compare": "docs/quantizing.md",
}


@marks.other_programs
def test_the_chart_is_drawn_from_its_table(tmp_path):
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


@pytest.mark.parametrize("name", ["lazygguf", *cli.COMMANDS])
def test_every_option_is_named_on_its_commands_page(name):
    top, commands = cli.build_parsers()
    parser = {"lazygguf": top, **commands}[name]
    options = {flag for action in parser._actions for flag in action.option_strings}
    page = read(PAGE_OF_COMMAND.get(name, "docs/headless.md"))
    assert f"`{name}" in page or f"lazygguf {name}" in page
    assert options - set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", page)) <= {"-h", "--help"}


def test_the_changelog_begins_with_this_version():
    (version,) = re.findall(r'(?m)^version = "(.+)"$', read("pyproject.toml"))
    assert re.findall(r"(?m)^## (.+)$", read("CHANGELOG.md"))[0] == version


def test_both_lists_of_requirements_are_the_same():
    project = pytest.importorskip("tomllib").loads(read("pyproject.toml"))
    assert project["project"]["dependencies"] == read("requirements.txt").split()
    found = [path for top in ROOT.glob("*/__init__.py") for path in top.parent.rglob(top.name)]
    packages = {".".join(["lazygguf", *path.parent.relative_to(ROOT).parts]) for path in found}
    assert set(project["tool"]["setuptools"]["packages"]) == {"lazygguf", *packages}


def test_anchors_are_githubs():
    page = "# Tokenize (GGUF)\n```sh\n# a comment\n```\n## ComfyUI's `max_size_gb`\n## 0.2\n## 0.2"
    assert anchors(page) == ["tokenize-gguf", "comfyuis-max_size_gb", "02", "02-1"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    def exists(link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(read(target)))

    assert [link for link in local_links(read(page)) if not exists(link)] == []


def test_the_readme_links_to_every_page():
    pages = {page for page in PAGES if page != "README.md" and not page.startswith("web/")}
    assert pages - set(local_links(read("README.md"))) == set()


def test_nothing_in_the_checkout_hides_a_library():
    """Python finds the files beside a script first, and transformers imports `kernels`."""
    ours = {path.stem for path in (*ROOT.glob("*.py"), *ROOT.glob("benchmarks/*.py"))}
    ours |= {path.parent.name for path in ROOT.glob("*/__init__.py")}
    libraries = {"kernels", *sys.stdlib_module_names, *importlib.metadata.packages_distributions()}
    assert {name for name in ours & libraries if not name.startswith("__")} == set()
