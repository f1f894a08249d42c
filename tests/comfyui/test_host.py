"""`host.py` lists all that we use of ComfyUI, and the tested releases have all of it."""

import ast
import inspect
import re

import comfy.sd
import pytest

from lazygguf.comfyui import host
from lazygguf.comfyui.feature import Feature, Names, Words
from lazygguf.comfyui.layers import GGMLOps
from lazygguf.comfyui.patching.patcher import PackedModelPatcher
from lazygguf.comfyui.text_encoders.clip import CLIP
from lazygguf.comfyui.text_encoders.skipping import SkippingClipModel, verdicts
from lazygguf.errors import GGUFError
from support.logs import warnings_in
from support.pack import ROOT
from support.places import COMFYUI
from support.versions import COMFYUI_VERSION, TESTED

DECLARED = {
    f"{need.module}.{name.partition('(')[0]}"
    for feature in host.FEATURES
    for need in feature.needs
    if isinstance(need, Names)
    for name in need.names
}


@pytest.mark.parametrize("feature", host.FEATURES, ids=lambda feature: feature.title)
def test_nothing_is_turned_off(feature):
    assert feature.state() == "on" or feature.since > COMFYUI_VERSION


def test_the_tested_encoders_need_no_proof():
    assert (verdicts.source_digest() == verdicts.TESTED_SOURCE) == (COMFYUI_VERSION == TESTED)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (PackedModelPatcher, "comfy.model_patcher.ModelPatcher"),
        (CLIP, "comfy.sd.CLIP"),
        (SkippingClipModel, "comfy.sd1_clip.SDClipModel"),
        (GGMLOps.Linear, "comfy.ops.manual_cast.Linear"),
        (GGMLOps.Embedding, "comfy.ops.manual_cast.Embedding"),
    ],
)
def test_each_override_is_declared(ours, theirs):
    of_comfyui = [base for base in ours.__mro__[1:] if base.__module__.startswith("comfy.")]
    inherited = {name for base in of_comfyui for name in vars(base) if not name.startswith("__")}
    own = {name for name, value in vars(ours).items() if inspect.isfunction(value)}
    overrides = {f"{theirs}.{name}" for name in own & inherited}
    assert overrides and overrides <= DECLARED


def names_used(path):
    """The dotted names of ComfyUI's in a module's code, and in what it resolves by name."""
    tree = ast.parse(path.read_text("utf-8"))
    inner = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and id(node) not in inner:
            name = re.sub(r"\(.*|\.__\w+__$", "", ast.unparse(node))
            yield re.sub(r"^management\.", "comfy.model_management.", name)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+:[\w.]+", str(node.value)):
            yield node.value.replace(":", ".")
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_name_that_the_source_uses_is_declared():
    paths = [ROOT / "nodes.py", *ROOT.glob("comfyui/**/*.py")]
    paths.remove(ROOT / "comfyui/bulk/library.py")  # It starts ComfyUI, before any check can run.
    used = {name for path in paths for name in names_used(path)}
    theirs = {
        name for name in used if re.match(r"(comfy(_(api|execution|aimdo))?|folder_paths)\.", name)
    }
    assert len(theirs) > 60

    def is_declared(name):
        return any(
            f"{name}.".startswith(f"{each}.") or each.startswith(f"{name}.") for each in DECLARED
        )

    assert {name for name in theirs if not is_declared(name)} == set()


@pytest.mark.parametrize(
    ("need", "fault"),
    [
        (Names("comfy.sd", ["CLIP.clone", "CLIP.copy"]), "comfy.sd has no CLIP.copy"),
        (Names("comfy.absent", ["CLIP"]), "comfy.absent has no CLIP"),
        (Names("comfy.sd", ["detect_te_model(sd, hint)"]), "does not take sd, hint"),
        (Words("comfy.sd", ["layer_idx", "ayer_idx"]), "comfy.sd does not mention ayer_idx"),
        (Words("comfy.absent", ["CLIP"]), "there is no comfy.absent"),
    ],
)
def test_a_lack_is_said_once_or_refused_each_time(need, fault, caplog):
    feature = Feature("a feature", [need], "it is slower")
    assert [feature.works(), feature.attempt(pytest.fail)] == [False, None]
    (warning,) = warnings_in(caplog)
    assert fault in warning and "so it is slower" in warning
    for _ in range(2):
        with pytest.raises(GGUFError, match=f"a feature would not work.*0.33.0.*{fault}"):
            feature.require()


def test_a_lack_in_an_older_release_is_no_warning(caplog):
    feature = Feature("a feature", [Names("comfy.absent", ["CLIP"])], since=(99, 0))
    assert not feature.works() and not warnings_in(caplog)
    with pytest.raises(GGUFError, match=r"Update ComfyUI\. Details: it is older than 99\.0"):
        feature.require()


@pytest.mark.parametrize(
    "error", [MemoryError, comfy.model_management.InterruptProcessingException], ids=str
)
def test_a_cancel_or_a_lack_of_memory_turns_nothing_off(error):
    errors = [error(), error()]

    def fail_twice():
        if errors:
            raise errors.pop()

    feature = Feature("a feature", [], "it is slower", self_check=fail_twice)
    for _ in range(2):  # In the check, which is then made again.
        with pytest.raises(error):
            feature.works()
    errors.append(error())
    with pytest.raises(error):
        feature.attempt(fail_twice)
    assert feature.state() == "on"


def test_doctor_lists_every_feature(command, monkeypatch):
    monkeypatch.setattr("lazygguf.cli.doctor.FORMATS", {})
    monkeypatch.chdir(COMFYUI / "comfy")
    status, output, _ = command("doctor", "--device", "cpu")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0 and all(f"{each.title} {each.state()}" in lines for each in host.FEATURES)
