"""The nodes' inputs, menus and help pages."""

import functools
import inspect

import comfy.sd
import folder_paths
import nodes as comfy_nodes
import pytest

import lazygguf
from lazygguf import nodes
from support.originals import FIXTURES
from support.pack import ROOT
from support.shrunk import CASES, conditioning


@pytest.mark.parametrize("name", lazygguf.NODE_CLASS_MAPPINGS)
def test_inputs_explain_themselves(name):
    node = lazygguf.NODE_CLASS_MAPPINGS[name]
    required, optional = (node.INPUT_TYPES().get(kind, {}) for kind in ("required", "optional"))
    assert list(inspect.signature(getattr(node(), node.FUNCTION)).parameters)[
        : len(required)
    ] == list(required)
    assert all(spec[1]["tooltip"] for spec in (required | optional).values())
    assert (
        node.DESCRIPTION
        and node.SEARCH_ALIASES
        and len(node.OUTPUT_TOOLTIPS) == len(node.RETURN_TYPES)
    )
    page = (ROOT / f"web/docs/{name}.md").read_text("utf-8")
    assert [key for key in required | optional if f"`{key}`" not in page] == []


@pytest.mark.parametrize("name", ["CLIPLoader", "DualCLIPLoader"])
def test_the_type_lists_are_comfyuis(name):
    ours, theirs = getattr(nodes, f"{name}GGUF"), getattr(comfy_nodes, name)
    assert ours.INPUT_TYPES()["required"]["type"][0] == theirs.INPUT_TYPES()["required"]["type"][0]


def test_extra_model_paths(encoders, unets, tmp_path):
    from utils.extra_config import load_extra_path_config

    for folder in ("a", "b", "c"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{folder}.gguf").touch()
        (tmp_path / folder / "notes.txt").touch()
    (tmp_path / "paths.yaml").write_text(
        f"mine:\n  base_path: {tmp_path}\n  text_encoders: a\n  clip_gguf: b\n  unet: c\n"
    )
    load_extra_path_config(tmp_path / "paths.yaml")
    assert nodes.CLIPLoaderGGUF.INPUT_TYPES()["required"]["clip_name"][0] == ["a.gguf", "b.gguf"]
    assert nodes.UnetLoaderGGUF.INPUT_TYPES()["required"]["unet_name"][0] == ["c.gguf"]
    assert folder_paths.get_filename_list("unet_gguf") == ["c.gguf"]
    assert ".gguf" not in folder_paths.supported_pt_extensions


def test_the_reading_nodes_give_the_commands_text(encoders, command):
    path = encoders / "m.gguf"
    path.write_bytes((FIXTURES / "gemma2.gguf").read_bytes())
    (report,) = nodes.InspectGGUF().inspect("m.gguf")
    differing = set(command("inspect", path)[1].splitlines()) - set(report.splitlines())
    assert {line.split(":")[0] for line in differing} == {
        "File",
        "Loads",
        "Node",
        "Memory",
        "Missing",
        "Note",
    }
    text, count = nodes.TokenizeGGUF().tokenize("m.gguf", "a cat")
    assert (text + "\n", count) == (command("tokenize", path, "a cat")[1], 3)


def test_a_new_projector_makes_the_encoder_load_again_and_other_files_do_not(encoders):
    (encoders / "m.gguf").write_bytes((FIXTURES / "gemma3.gguf").read_bytes())
    stamp = functools.partial(nodes.CLIPLoaderGGUF.IS_CHANGED, clip_name="m.gguf", type="ltxv")
    before = stamp()
    (encoders / "other.gguf").write_bytes((FIXTURES / "t5.gguf").read_bytes())
    (encoders / "unrelated.gguf").write_bytes((FIXTURES / "mmproj/qwen3.5.gguf").read_bytes())
    assert stamp() == before
    (encoders / "eyes.gguf").write_bytes((FIXTURES / "mmproj/gemma3.gguf").read_bytes())
    assert stamp() != before == stamp(mmproj="none")


def test_a_cancel_stops_a_load(encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        nodes.CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")
    assert (
        conditioning(nodes.CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")[0])
        .isfinite()
        .all()
    )
