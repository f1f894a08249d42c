"""ComfyUI's front end in headless Chromium."""

import json
import os
import shutil
from pathlib import Path

import pytest

SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Notification.ShowVersionUpdates": False,
    "Comfy.VersionCompatibility.DisableWarnings": True,
}


@pytest.fixture(scope="module")
def page(server):
    """The editor, open on the test module's own `server`."""
    api = pytest.importorskip("playwright.sync_api")
    chromium = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or pytest.skip("needs Chromium on PATH")
    )
    (server.base / "user/default").mkdir(exist_ok=True)
    (server.base / "user/default/comfy.settings.json").write_text(json.dumps(SETTINGS))
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        page = browser.new_page(viewport={"width": 1480, "height": 800})
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        wait_until_ready(page)
        yield page
        browser.close()


def wait_until_ready(page):
    page.wait_for_function(
        "!!window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner"
    )


BUILD = """async nodes => {
    const width = 380;
    const extra = {ds: {scale: 1, offset: [0, 0]}};
    await app.loadGraphData({nodes: [], links: [], version: 0.4, extra});
    const made = {};
    for (const [id, {class_type, inputs, pos, size}] of Object.entries(nodes)) {
        const node = made[id] = LiteGraph.createNode(class_type);
        node.id = Number(id);
        app.graph.add(node);
        node.pos = pos ?? [100 + (width + 30) * (id - 1), 150];
        node.setSize(size ?? [width, node.size[1]]);
        for (const widget of node.widgets ?? [])
            if (widget.name in inputs) widget.value = inputs[widget.name];
    }
    for (const [id, {inputs}] of Object.entries(nodes))
        for (const [name, from] of Object.entries(inputs))
            if (Array.isArray(from))
                made[from[0]].connect(from[1], made[id], made[id].findInputSlot(name));
}"""

LISTEN = """() => {
    window.ended = null;
    for (const kind of ["execution_success", "execution_error"])
        app.api.addEventListener(kind, ({detail}) => { window.ended = detail; }, {once: true});
}"""


def build(page, graph):
    """A new workflow, from one in the API's format. A node may have a `pos` and a `size`."""
    page.evaluate("() => app.extensionManager.command.execute('Comfy.RefreshNodeDefinitions')")
    page.evaluate(BUILD, graph)


def run(page):
    """Press Run. Returns the error's message, or None."""
    page.evaluate(LISTEN)
    page.get_by_test_id("queue-button").click()
    page.wait_for_function("window.ended", timeout=300_000)
    return page.evaluate("window.ended.exception_message")


def toggle_panel(page):
    page.get_by_role("button", name="Toggle properties panel").click()


def screenshot(page, name):
    if folder := os.environ.get("LAZYGGUF_SCREENSHOTS"):
        page.wait_for_timeout(2500)
        page.screenshot(path=Path(folder, f"{name}.png"))
