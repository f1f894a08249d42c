"""The templates in ComfyUI's real front end."""

import os
import shutil
import urllib.parse

import pytest

from lazygguf.encode.demo import write_gguf
from support.browser import front_end
from support.places import from_hub
from support.server import PACK_FOLDER, TEMPLATES, serving, workflow

OPEN = """async url => {
    await app.loadGraphData(await (await fetch(url)).json());
    return app.graph.nodes.map(node => [node.type, node.type in LiteGraph.registered_node_types]);
}"""
PREVIEWS = """app.graph.nodes.filter(node => node.type == "PreviewAny")
    .map(node => app.nodeOutputs[node.id]?.text?.[0])"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("front-end")
    with serving(base) as running:
        folder = from_hub("google-t5/t5-base", "config.json", "tokenizer.json", "model.safetensors")
        write_gguf(folder, base / "models/text_encoders/t5-base-Q8_0.gguf")
        yield running
    shutil.rmtree(base)


@pytest.fixture(scope="module")
def page(server):
    with front_end(server) as opened:
        yield opened


def open_template(page, name):
    return dict(
        page.evaluate(
            OPEN, urllib.parse.quote(f"/api/workflow_templates/{PACK_FOLDER}/{name}.json")
        )
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_has_no_missing_nodes_and_is_its_api_twin(name, page):
    assert all(open_template(page, name).values())
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    for number, node in workflow(name).items():
        assert prompt[number]["class_type"] == node["class_type"]
        assert node["inputs"].items() <= prompt[number]["inputs"].items()


def test_load_encode_and_inspect(page):
    open_template(page, "inspect")
    page.get_by_test_id("queue-button").click()
    page.wait_for_function(f"{PREVIEWS}.every(Boolean)")
    report, tokens, conditioning = page.evaluate(PREVIEWS)
    assert "T5 v1.0" in report and "stable_audio for Stable Audio" in report
    assert "'▁red'" in tokens and "tensor" in conditioning
    page.wait_for_function(
        "report => [...document.querySelectorAll('textarea')].some(box => box.value == report)",
        arg=report,
    )
    if path := os.environ.get("LAZYGGUF_SCREENSHOT"):
        page.wait_for_timeout(6000)
        page.screenshot(path=path)


def test_the_help_pages_are_served(page, server):
    response = page.request.get(f"{server.url}/extensions/{PACK_FOLDER}/docs/CLIPLoaderGGUF.md")
    assert response.text().startswith("# CLIPLoader (GGUF)")
