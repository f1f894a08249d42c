"""ComfyUI's front end in headless Chromium."""

import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from lazygguf.quantize.demo import write_gguf

from .diffusion import weights_of
from .files import Model
from .server import node, serving
from .sources import t5_base

T5, WAN = "t5-base-Q8_0.gguf", "wan-Q8_0.gguf"
MARKUP = "<img src=x onerror='window.ran=1'> **bold** [a](https://b)"
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Notification.ShowVersionUpdates": False,
    "Comfy.VersionCompatibility.DisableWarnings": True,
}


@contextlib.contextmanager
def serving_t5_base(base):
    """A server that has the real t5-base, and a small Wan."""
    (base / "models/text_encoders").mkdir(parents=True)
    write_gguf(t5_base(), base / "models/text_encoders" / T5)
    Model.of(weights_of("wan"), "wan").quantized().write(base / "models/diffusion_models" / WAN)
    # In a folder whose name has a dot, the editor finds no help pages.
    with serving(base, pack_folder="lazygguf") as running:
        yield running
    shutil.rmtree(base)


def encoding(type_name="stable_audio", text="a red fox", file=T5):
    return {
        "1": node("CLIPLoaderGGUF", clip_name=file, type=type_name),
        "2": node("CLIPTextEncode", text=text, clip=["1", 0]),
        "3": node("PreviewAny", source=["2", 0]),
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
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        wait_until_ready(page)
        yield page
        browser.close()


@pytest.fixture(params=["classic", "nodes-2.0"])
def renderer(request, page):
    """Each of the editor's renderers in turn."""
    page.evaluate(
        "on => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)",
        request.param != "classic",
    )
    yield request.param
    page.evaluate("() => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', false)")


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
    for (const kind of ["execution_success", "execution_error", "execution_interrupted"])
        app.api.addEventListener(kind, ({detail}) => { window.ended = detail; }, {once: true});
}"""
# The editor notes a change only at a key or a click.
NOTE_CHANGES = """() => {
    const tracker = app.extensionManager.workflow.activeWorkflow.changeTracker;
    (tracker.captureCanvasState ?? tracker.checkState).call(tracker);
}"""


def execute(page, name):
    page.evaluate("name => app.extensionManager.command.execute(name)", name)


def settle(page):
    """Wait until the page has drawn what it knows, so that a test may say what is absent."""
    page.evaluate("async () => { for (let n = 4; n--; ) await new Promise(requestAnimationFrame) }")


def close_notifications(page):
    toast = page.evaluate_handle("app.extensionManager.toast")
    toast.evaluate("toast => toast.removeAll ? toast.removeAll() : toast.dismissAll()")


def build(page, graph):
    """A new workflow, from one in the API's format. A node may have a `pos` and a `size`."""
    execute(page, "Comfy.RefreshNodeDefinitions")
    page.evaluate(BUILD, graph)
    close_notifications(page)
    settle(page)
    page.evaluate(NOTE_CHANGES)


def set_value(page, node_id, name, value):
    """It is noted in the same call, or the editor might fold it into the last step of its undo."""
    script = f"""([id, name, value]) => {{
        app.graph.getNodeById(id).widgets.find(widget => widget.name == name).value = value;
        app.canvas.setDirty(true, true);
        ({NOTE_CHANGES})();
    }}"""
    page.evaluate(script, [node_id, name, value])


def _is_a_prompt(request):
    return request.method == "POST" and request.url.endswith("/prompt")


def start(page):
    page.evaluate(LISTEN)
    # Messages are drawn only once the page has this answer, which a short run may overtake.
    with page.expect_request_finished(_is_a_prompt):
        page.get_by_test_id("queue-button").click()


def finish(page):
    """Returns the error's message, or None."""
    page.wait_for_function("window.ended", timeout=300_000)
    settle(page)
    return page.evaluate("window.ended.exception_message")


def run(page):
    """Press Run. Returns the error's message, or None."""
    start(page)
    return finish(page)


def report(page, having=""):
    """The text of a report, once it has these words."""
    found = page.locator(".lazygguf-text:visible", has_text=having).first
    found.wait_for()
    return found.inner_text()


def callout(page, node_id):
    return page.locator(f'.lazygguf-callout[data-of-node="{node_id}"]')


def said(page, node_id, kind="warning", having=""):
    """The warnings or errors on a node's card, once one has these words."""
    rows = callout(page, node_id).locator(f".lazygguf-{kind}:visible")
    rows.filter(has_text=having).first.wait_for()
    return rows.all_inner_texts()


def signs(page):
    """The ids of the nodes that have a sign."""
    settle(page)
    script = "all => all.map(each => each.dataset.ofNode).sort()"
    return page.locator(".lazygguf-callout").evaluate_all(script)


def node_boxes(page):
    """Each node's place on the screen, by its id. Nodes 2.0 has an element for it."""
    script = """() => Object.fromEntries(app.canvas.graph.nodes.map(node => {
        const element = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
        if (element) return [node.id, element.getBoundingClientRect().toJSON()];
        const {ds, canvas} = app.canvas, origin = canvas.getBoundingClientRect();
        const [left, top, width, height] = node.getBounding();
        const [x, y] = ds.convertOffsetToCanvas([left, top]);
        const size = {width: width * ds.scale, height: height * ds.scale};
        return [node.id, {x: x + origin.x, y: y + origin.y, ...size}];
    }))"""
    settle(page)
    return page.evaluate(script)


def overlapping(boxes):
    """The pairs of names whose boxes overlap."""

    def along(a, b, start, length):
        return min(a[start] + a[length], b[start] + b[length]) - max(a[start], b[start]) > 1

    return [
        (one, other)
        for (one, a), (other, b) in itertools.combinations(boxes.items(), 2)
        if along(a, b, "x", "width") and along(a, b, "y", "height")
    ]


def saved_nodes(page):
    """The nodes as a workflow's file has them, but for their `order`, which a run sets."""
    nodes = page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize())).nodes")
    return [each | {"order": None} for each in nodes]


def toggle_panel(page):
    page.get_by_role("button", name="Toggle properties panel").click()


def screenshot(page, name):
    if folder := os.environ.get("LAZYGGUF_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        is_vue = page.evaluate("LiteGraph.vueNodesMode")
        page.screenshot(path=Path(folder, f"{name}{'-2.0' if is_vue else ''}.png"))
