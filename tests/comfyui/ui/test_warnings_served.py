"""A run's warnings, as the server gives them to a caller, with and without ComfyUI's cache."""

import shutil

import pytest

from support import marks
from support.files import random_t5_base
from support.holes import with_a_small_hole
from support.server import node, serving

pytestmark = [marks.servers, marks.oldest]

# Two nodes for these tests alone. One warns as lazygguf's code does inside another pack's node,
# and the other runs the loader as a node that it adds to the graph.
HELPERS = """
import logging, os
from comfy_execution.graph_utils import GraphBuilder
said = set()
class Warn:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"clip": ("CLIP",), "text": ("STRING",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    def run(self, clip, text):
        is_once = text == "once"
        if (is_once and text not in said) or os.path.exists(text):
            said.add(text)
            logging.getLogger("lazygguf").warning(text, extra={"is_said_once": is_once})
        return ()
class Expand:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"name": ("STRING",)}})
    RETURN_TYPES, FUNCTION = ("CLIP",), "run"
    def run(self, name):
        graph = GraphBuilder()
        loader = graph.node("CLIPLoaderGGUF", clip_name=name, type="wan")
        return {"result": (loader.out(0),), "expand": graph.finalize()}
NODE_CLASS_MAPPINGS = {"Warn": Warn, "Expand": Expand}
"""


@pytest.fixture(scope="module", params=["--cache-classic", "--cache-none"])
def server(request, tmp_path_factory):
    base = tmp_path_factory.mktemp("warnings")
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes/helpers.py").write_text(HELPERS)
    with serving(base, ("--cpu", request.param)) as running:
        running.has_cache = request.param != "--cache-none"
        path = random_t5_base().quantized().write(base / "models/text_encoders/t5.gguf")
        with_a_small_hole(shutil.copy(path, path.with_name("holed.gguf")))
        yield running
    shutil.rmtree(base)


def warnings_of(server, graph):
    prompt_id = server.submit(graph)
    assert server.finish(prompt_id)["status"]["completed"]
    found = server.call(f"/lazygguf/warnings/{prompt_id}")
    return [(each["node"], each["message"]) for each in found]


def loading(name="t5.gguf", **inputs):
    return {"1": node("CLIPLoaderGGUF", clip_name=name, type="stable_audio", **inputs)}


def test_damage_stays_with_the_loader_until_the_file_is_replaced(server):
    def encoding(text):
        encode = node("CLIPTextEncode", text=text, clip=["1", 0])
        graph = loading("holed.gguf") | {"2": encode, "3": node("PreviewAny", source=["2", 0])}
        return warnings_of(server, graph)

    ((where, message),) = first = encoding("a fox")
    assert where == "1" and "may be damaged" in message
    assert encoding("a cat") == encoding("a cat") == first
    folder = server.base / "models/text_encoders"
    shutil.copy(folder / "t5.gguf", folder / "new").replace(folder / "holed.gguf")
    assert encoding("a cat") == []


def test_any_node_repeats_its_warning_until_it_runs_again(server):
    warn = node("Warn", clip=["1", 0], text="full")
    (server.base / "full").touch()
    assert warnings_of(server, loading() | {"2": warn}) == [("2", "full")]
    (server.base / "full").unlink()
    assert warnings_of(server, loading() | {"2": warn}) == [("2", "full")] * server.has_cache
    assert warnings_of(server, loading(device="cpu") | {"2": warn}) == []
    assert warnings_of(server, loading() | {"2": warn}) == []


def test_what_is_logged_once_holds_for_the_same_kind_of_loader(server):
    def warning(text, *name, **inputs):
        graph = loading(*name, **inputs) | {"2": node("Warn", clip=["1", 0], text=text)}
        return warnings_of(server, graph)

    assert warning("once", device="default") == [("2", "once")]
    assert warning("other", "holed.gguf", device="default") == [("2", "once")]
    assert warning("other", device="cpu") == []


def test_a_warning_from_an_added_node_is_on_the_node_that_added_it(server):
    graph = {"7": node("Expand", name="t5.gguf"), "8": node("Warn", clip=["7", 0], text="quiet")}
    ((where, message),) = warnings_of(server, graph)
    assert where == "7" and "the type wan does not fit" in message
