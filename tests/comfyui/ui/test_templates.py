"""The templates in ComfyUI's real front end, from the template browser to a saved picture."""

import json
import shutil
import urllib.parse

import numpy as np
import pytest
from PIL import Image

from support import marks
from support.browser import run, screenshot, toggle_panel
from support.originals import FIXTURES
from support.pack import ROOT
from support.server import (
    PACK_FOLDER,
    TEMPLATES,
    files_of,
    install_stand_ins,
    serving_stand_ins,
    workflow,
)

pytestmark = marks.browser

WITH_MODELS = [name for name in TEMPLATES if name != "inspect"]

OPEN = """async url => {
    await app.extensionManager.command.execute("Comfy.RefreshNodeDefinitions");
    await app.loadGraphData(await (await fetch(url)).json());
    return app.graph.nodes.map(node => node.type in LiteGraph.registered_node_types);
}"""
MAKE_SMALL = """() => {
    const small = {width: 64, height: 64, length: 5, steps: 2, megapixels: 0.01};
    for (const widget of app.graph.nodes.flatMap(node => node.widgets ?? []))
        widget.value = small[widget.name] ?? widget.value;
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_stand_ins(tmp_path_factory.mktemp("templates")) as running:
        yield running


def open_template(page, name):
    url = urllib.parse.quote(f"/api/workflow_templates/{PACK_FOLDER}/{TEMPLATES[name]}.json")
    assert all(page.evaluate(OPEN, url))


def test_the_template_browser_shows_each_with_its_thumbnail(page):
    page.evaluate("() => app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    page.get_by_text(PACK_FOLDER, exact=True).first.click()
    for title in TEMPLATES.values():
        page.get_by_role("heading", name=title, exact=True).scroll_into_view_if_needed()
        picture = page.get_by_alt_text(title, exact=True).first
        page.wait_for_function("image => image.naturalWidth == 400", arg=picture.element_handle())
    screenshot(page, "template-browser")
    page.keyboard.press("Escape")


@pytest.mark.parametrize("name", WITH_MODELS)
def test_a_template_is_its_api_twin_and_links_to_every_file(name, page):
    open_template(page, name)
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    assert prompt.keys() == workflow(name).keys()
    for number, expected in workflow(name).items():
        assert prompt[number]["class_type"] == expected["class_type"]
        assert expected["inputs"].items() <= prompt[number]["inputs"].items()
    nodes = json.loads((ROOT / f"example_workflows/{TEMPLATES[name]}.json").read_text())["nodes"]
    models = [model for each in nodes for model in each["properties"].get("models", [])]
    assert {model["name"]: model["directory"] for model in models} == files_of(name)
    note = page.locator(".comfy-markdown:visible")
    for model in models:
        assert note.get_by_role("link", name=model["name"]).get_attribute("href") == model["url"]
        above = note.inner_text().partition(model["name"])[0]
        assert above.rpartition("models/")[2].split()[0] == model["directory"]
    screenshot(page, f"template-{name}")


def test_missing_files_are_listed_under_their_folders(page):
    open_template(page, "qwen_image_edit")
    page.get_by_test_id("error-overlay-see-errors").click()
    panel = page.get_by_test_id("properties-panel")
    panel.get_by_text("mmproj-F16.gguf").first.wait_for()
    screenshot(page, "missing-models")
    text = panel.inner_text()
    assert all(
        name in text and folder in text for name, folder in files_of("qwen_image_edit").items()
    )
    assert "Unknown" not in text
    toggle_panel(page)


def test_the_inspect_template_is_inspect_alone_and_takes_any_file(page, server):
    shutil.copy(FIXTURES / "gemma2.gguf", server.base / "models/text_encoders/0.gguf")
    open_template(page, "inspect")
    assert page.evaluate("app.graph.nodes.map(node => node.type)") == ["InspectGGUF"]
    assert run(page) is None
    page.locator(".lazygguf-text", has_text="text encoder, Gemma 2").wait_for()
    screenshot(page, "template-inspect")


@pytest.mark.parametrize("name", WITH_MODELS)
def test_a_template_runs_to_a_saved_output(name, page, server):
    install_stand_ins(server, name)
    open_template(page, name)
    page.evaluate(MAKE_SMALL)
    assert run(page) is None
    screenshot(page, f"template-{name}-run")
    (saved,) = (server.base / "output").glob(f"{name}_0*")
    with Image.open(saved) as picture:
        assert min(picture.size) >= 64 and np.asarray(picture).std() > 1
        assert getattr(picture, "n_frames", 1) == (5 if name == "wan" else 1)
