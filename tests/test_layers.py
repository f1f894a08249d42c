"""Which parts of the source may import which. docs/development.md draws the same layers."""

import ast
import re
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name

import pytest

from support import marks
from support.pack import ROOT

# From the bottom up. A part may import those of earlier layers, but not those beside it.
LAYERS = [
    ("errors",),
    ("container",),
    ("quant",),
    ("vocab", "damage", "dequant", "storage"),
    ("families", "ops"),
    ("weights", "reports"),
    ("loader", "hf"),
    ("encode",),
    ("quantize",),
    ("comfyui",),
    ("nodes", "cli"),
    ("__init__", "__main__"),
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}

# `lazygguf inspect` and `tokenize` start at once because these load no torch.
WITHOUT_TORCH = (
    "errors",
    "quant.formats",
    "quant.matmuls",
    "container",
    "vocab",
    "damage",
    "families",
    "reports",
    "storage.__init__",
    "storage.sizes",
    "cli.__init__",
    "cli.arguments",
    "cli.detokenize",
    "cli.inspect",
    "cli.tokenize",
)

NEEDS_TORCH = {"torch", "comfy_kitchen", "transformers"}
COMFYUI = {
    "comfy",
    "comfy_aimdo",
    "comfy_api",
    "comfy_execution",
    "comfy_extras",
    "comfyui_version",
}
COMFYUI |= {"execution", "folder_paths", "nodes", "server"}

SOURCE = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for pattern in ("*.py", *(f"{part}/**/*.py" for part in LEVEL))
    for path in ROOT.glob(pattern)
}


def within(module, *parts):
    return any(f"{module}.".startswith(f"{part}.") for part in parts)


def nodes_that_run(node):
    """All but the code that is only there for mypy."""
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


def imports(module, walk=nodes_that_run):
    """Full dotted names, from imports inside functions too."""
    package = f"lazygguf.{module}".rpartition(".")[0]
    for node in walk(SOURCE[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def own_imports(module, walk=nodes_that_run):
    ours = [name for name in imports(module, walk) if within(name, "lazygguf")]
    return [name.removeprefix("lazygguf.") for name in ours]


def test_the_root_holds_only_the_entry_points_and_the_layers():
    files = {path.stem for path in ROOT.glob("*.py")}
    assert files == {"__init__", "nodes", "loader", "dequant", "ops", "__main__", "errors"}
    assert files | {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LEVEL)


def test_imports_point_down():
    upward = set()
    for module in SOURCE:
        part = module.partition(".")[0]
        for name in own_imports(module, ast.walk):  # With those that are only there for mypy.
            other = name.partition(".")[0]
            if other != part and LEVEL[other] >= LEVEL[part]:
                upward.add((module, name))
    # `ops.GGMLOps` is released under that name. It is imported only when it is asked for.
    assert upward == {("ops", "comfyui.layers.GGMLOps")}


@pytest.mark.parametrize("module", [module for module in SOURCE if within(module, *WITHOUT_TORCH)])
def test_no_torch(module):
    assert [name for name in imports(module) if within(name, *NEEDS_TORCH)] == []
    assert [name for name in own_imports(module) if not within(name, *WITHOUT_TORCH)] == []


def test_only_its_own_folder_and_the_nodes_import_comfyui():
    importers = {m for m in SOURCE if any(within(name, *COMFYUI) for name in imports(m))}
    assert {module.partition(".")[0] for module in importers} == {"comfyui", "nodes"}
    ours = {m for m in SOURCE if any(within(name, "comfyui", "nodes") for name in own_imports(m))}
    assert {module.partition(".")[0] for module in ours} == {
        "comfyui",
        "nodes",
        "ops",
        "cli",
        "__init__",
    }


def test_only_the_tensors_module_touches_its_private_fields():
    touching = {
        module
        for module, tree in SOURCE.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in ("_qdata", "_params")
    }
    assert touching == {"quant.tensor"}


def test_no_two_classes_have_one_name():
    classes = Counter(
        node.name
        for tree in SOURCE.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in classes.items() if count > 1] == []


def texts_in(node):
    """The strings of a module, without its docstrings."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def test_no_message_points_to_a_page_that_the_editor_cannot_open():
    texts = [text for tree in SOURCE.values() for text in texts_in(tree)]
    assert any("Download" in text for text in texts)
    # The one that is left is no message, but the name of a model card.
    assert [text for text in texts if re.search(r"\w\.md\b", text)] == ["README.md"]


@marks.other_programs
def test_transformers_can_be_imported_from_the_checkout():
    subprocess.run(
        [sys.executable, "-c", "from transformers import LlamaModel"], cwd=ROOT, check=True
    )
