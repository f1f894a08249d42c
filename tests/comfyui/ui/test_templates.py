"""The templates in ComfyUI's real front end, from the template browser to a saved picture."""

import json
import shutil
import urllib.parse

import numpy as np
import pytest
from PIL import Image

from lazygguf.container import read_gguf
from support import marks
from support.browser import (
    close_notifications,
    execute,
    node_boxes,
    overlapping,
    report,
    run,
    screenshot,
    settle,
    signs,
    toggle_panel,
)
from support.originals import FIXTURES
from support.server import (
    PACK_FOLDER,
    TEMPLATES,
    files_of,
    install_stand_ins,
    serving_stand_ins,
    template_path,
    workflow,
)

pytestmark = marks.browser

WITH_MODELS = [name for name in TEMPLATES if name != "inspect"]

OPEN = """async url => {
    await app.extensionManager.command.execute("Comfy.RefreshNodeDefinitions");
    const saved = await (await fetch(url)).json();
    await app.loadGraphData(saved, true, true, null, {openSource: "template"});
    return app.graph.nodes.map(node => node.type in LiteGraph.registered_node_types);
}"""
NOTE = ".comfy-markdown .tiptap:visible, .comfy-markdown-content"
UNMUTE = "() => app.graph.nodes.forEach(node => { node.mode = 0; })"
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
    close_notifications(page)
    settle(page)


def test_without_a_file_inspect_says_what_to_do(page, server, renderer):
    for path in server.base.glob("models/*/*"):
        path.unlink()
    shutil.rmtree(server.base / "output/gguf", ignore_errors=True)
    open_template(page, "inspect")
    assert report(page, "There is no GGUF file yet. Put one in models/diffusion_models")
    assert "press R" in page.locator(NOTE).inner_text()
    screenshot(page, "template-inspect-empty")
    shutil.copy(FIXTURES / "gemma2.gguf", server.base / "models/text_encoders/0.gguf")
    execute(page, "Comfy.RefreshNodeDefinitions")
    assert report(page, "Choose a file and press Run.")
    open_template(page, "inspect")
    assert run(page) is None and report(page, "text encoder, Gemma 2")
    screenshot(page, "template-inspect")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_is_readable_as_it_opens(name, page, renderer):
    """The window has 1366 x 768 pixels. Below a zoom of 0.57, the classic canvas draws no text."""
    open_template(page, name)
    boxes = node_boxes(page)
    screenshot(page, f"template-{name}")
    assert page.evaluate("app.canvas.ds.scale") >= 0.75 and overlapping(boxes) == []
    view = dict(x=60, y=92, width=1306, height=676)  # Beside the side bar and below Run.
    for box in boxes.values():
        for start, length in (("x", "width"), ("y", "height")):
            assert 0 <= box[start] - view[start] <= view[length] - box[length]
    note = page.locator(NOTE)
    assert note.evaluate("note => note.scrollHeight <= note.clientHeight + 1")
    assert note.evaluate("n => parseFloat(getComputedStyle(n).fontSize) * app.canvas.ds.scale") > 10


def test_the_template_browser_shows_each_with_its_thumbnail(page):
    page.evaluate("() => app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    page.get_by_text(PACK_FOLDER, exact=True).first.click()
    for title in TEMPLATES.values():
        heading = page.get_by_role("heading", name=title, exact=True)
        heading.evaluate("heading => heading.scrollIntoView({block: 'end'})")
        picture = page.get_by_alt_text(title, exact=True).first
        page.wait_for_function("image => image.naturalWidth == 400", arg=picture.element_handle())
    screenshot(page, "template-browser")
    page.keyboard.press("Escape")


@pytest.mark.parametrize("name", WITH_MODELS)
def test_a_template_is_its_api_twin_and_links_to_every_file(name, page):
    open_template(page, name)
    page.evaluate(UNMUTE)
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    assert prompt.keys() == workflow(name).keys()
    for number, expected in workflow(name).items():
        assert prompt[number]["class_type"] == expected["class_type"]
        assert expected["inputs"].items() <= prompt[number]["inputs"].items()
    nodes = json.loads(template_path(name).read_text())["nodes"]
    models = [model for each in nodes for model in each["properties"].get("models", [])]
    assert {model["name"]: model["directory"] for model in models} == files_of(name)
    note = page.locator(NOTE)
    for model in models:
        link = note.get_by_role("link", name=model["name"]).get_attribute("href")
        assert link == f"{model['url']}#lazygguf"
        above = note.inner_text().partition(model["name"])[0]
        assert above.rpartition("models/")[2].split()[0] == model["directory"]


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


@pytest.mark.parametrize("name", [name for name in WITH_MODELS if "z_image_" not in name])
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


def test_the_template_of_the_cache_and_int8(page, server, renderer):
    install_stand_ins(server, "z_image_cache_int8")
    shutil.rmtree(server.base / "user/__lazygguf_cache", ignore_errors=True)
    open_template(page, "z_image_cache_int8")
    page.evaluate(MAKE_SMALL)
    for outcome in ("miss", "hit"):
        assert run(page) is None and report(page, f"Last encode: {outcome}")
    screenshot(page, "template-cache-run")


def test_the_template_that_saves_a_calibrated_model(page, server, renderer):
    install_stand_ins(server, "z_image_calibrate")
    open_template(page, "z_image_calibrate")
    page.evaluate(MAKE_SMALL)
    assert run(page) is None and report(page) == "Press Run to save."
    page.evaluate(UNMUTE)
    assert run(page) is None and signs(page) == []
    saved = server.base / "output" / report(page, "calibrated on").split(",")[0]
    assert read_gguf(saved).metadata["quantize.calibration"] == "imatrix"
    screenshot(page, "template-calibrate-run")
