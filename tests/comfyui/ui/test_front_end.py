"""The nodes' menus, rows and help pages, in ComfyUI's real front end."""

import json
import shutil

import pytest

from lazygguf import NODE_CLASS_MAPPINGS
from support import marks
from support.browser import (
    T5,
    WAN,
    build,
    callout,
    close_notifications,
    encoding,
    report,
    run,
    said,
    screenshot,
    serving_t5_base,
    toggle_panel,
)
from support.files import Model
from support.originals import FIXTURES, projector_of
from support.server import node

pytestmark = marks.browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("front-end")
    (base / "custom_nodes/ComfyUI-MultiGPU").mkdir(parents=True)  # The cause of a warning at start.
    with serving_t5_base(base) as running:
        shutil.copy(FIXTURES / "qwen3.gguf", base / "models/text_encoders")
        shutil.copy(projector_of("gemma3"), base / "models/text_encoders/eyes.gguf")
        yield running


def values_in_menu(page, name):
    script = "name => app.graph.nodes[0].widgets.find(w => w.name == name).options.values"
    return page.evaluate(script, name)


def test_a_warning_from_the_start_of_comfyui_is_shown(page):
    page.get_by_text("ComfyUI-MultiGPU offers its GGUF loaders only if").first.wait_for()
    screenshot(page, "startup-warning")
    close_notifications(page)


def test_a_long_encode_shows_its_progress(page):
    graph = encoding(text="fox " * 400)
    build(page, graph)
    page.evaluate("""() => {
        window.steps = [];
        app.api.addEventListener("progress_state", ({detail}) => {
            const {state, value, max} = detail.nodes["2"] ?? {};
            if (state == "running") steps.push(value / max);
        });
    }""")
    assert run(page) is None
    steps = page.evaluate("window.steps")
    assert steps == sorted(steps) and any(0 < step < 1 for step in steps)


def test_the_menus_of_projectors_and_split_files(page, server):
    encoders = server.base / "models/text_encoders"
    Model.fixture("gemma2").write(encoders / "parts/m.gguf", split_max_tensors=10)
    first, second, *others = sorted((encoders / "parts").iterdir())
    first.unlink()
    graph = encoding("lumina2")
    graph["1"]["inputs"]["clip_name"] = f"parts/{second.name}"
    build(page, graph)
    assert values_in_menu(page, "mmproj") == ["auto", "none", "eyes.gguf"]
    parts = [name for name in values_in_menu(page, "clip_name") if name.startswith("parts")]
    assert others and parts == [f"parts/{second.name}"]
    assert f"the part {first.name} is missing. Download it" in run(page)
    screenshot(page, "split-file")
    # A choice that the menu no longer has is still valid, and so reaches the loader.
    graph["1"]["inputs"] |= {"clip_name": T5, "mmproj": "qwen3.gguf"}
    assert "not a projector" in server.failure(graph)
    graph["1"]["inputs"]["mmproj"] = "absent.gguf"
    with pytest.raises(AssertionError, match=r"absent\.gguf is not in models/text_encoders"):
        server.submit(graph)


def test_a_loader_saved_with_comfyui_gguf_keeps_its_size(page):
    rows = {"CLIPLoaderGGUF": [T5, "stable_audio"], "DualCLIPLoaderGGUF": [T5, T5, "flux"]}
    rows |= {"TripleCLIPLoaderGGUF": [T5] * 3, "QuadrupleCLIPLoaderGGUF": [T5] * 4}
    rows |= {"UnetLoaderGGUF": [WAN], "UnetLoaderGGUFAdvanced": [WAN, "default", "default", False]}
    nodes = [
        dict(id=n + 1, type=name, pos=[150, 120 + 160 * n], size=[315, 34 + 24 * len(values)])
        | dict(widgets_values=values, flags={}, order=n, mode=0, properties={})
        for n, (name, values) in enumerate(rows.items())
    ]
    saved = dict(nodes=nodes, links=[], version=0.4, extra={"ds": {"scale": 1, "offset": [0, 0]}})
    sizes = "[1, 2, 3, 4, 5, 6].map(id => [...app.graph.getNodeById(id).size])"
    for _ in range(2):  # And when it is saved again, with the new inputs.
        page.evaluate("saved => app.loadGraphData(JSON.parse(saved))", json.dumps(saved))
        page.evaluate("app.canvas.draw(true, true)")
        assert page.evaluate(sizes) == [each["size"] for each in nodes]
        saved = page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
    page.mouse.click(300, 105, button="right")
    page.get_by_text("Show device, mmproj and matmul").click()
    assert page.evaluate(sizes)[0] == [315, 82 + 3 * 24]
    screenshot(page, "migrated")


@pytest.mark.parametrize("matmul", [[], ["int8"]], ids=["without matmul", "with it in use"])
def test_a_loader_hides_only_what_is_unused_and_has_no_room(matmul, page):
    loader = dict(id=1, type="CLIPLoaderGGUF", pos=[150, 120], size=[315, 130], flags={}, mode=0)
    loader["widgets_values"] = [T5, "stable_audio", "cpu", "auto", *matmul]
    saved = dict(nodes=[loader], links=[], version=0.4)
    page.evaluate("saved => app.loadGraphData(JSON.parse(saved))", json.dumps(saved))
    hidden = page.evaluate("app.graph.nodes[0].widgets.filter(w => w.hidden).map(w => w.name)")
    assert hidden == ([] if matmul else ["matmul"])
    inputs = page.evaluate("async () => (await app.graphToPrompt()).output[1].inputs")
    assert (inputs["device"], inputs["matmul"]) == ("cpu", "int8" if matmul else "exact")


def test_a_message_about_mmproj_offers_the_hidden_input(page):
    loader = dict(id=1, type="CLIPLoaderGGUF", pos=[150, 120], size=[315, 82], flags={}, mode=0)
    loader["widgets_values"] = ["eyes.gguf", "stable_audio"]
    page.evaluate("saved => app.loadGraphData(saved)", dict(nodes=[loader], links=[], version=0.4))
    page.evaluate("""() => {
        const preview = app.graph.add(LiteGraph.createNode("PreviewAny"));
        preview.pos = [600, 120];
        app.graph.getNodeById(1).connect(0, preview, 0);
    }""")
    assert "mmproj" in run(page)
    callout(page, 1).get_by_text("Show device, mmproj and matmul").click()
    assert not page.evaluate("app.graph.getNodeById(1).widgets.some(widget => widget.hidden)")


@pytest.mark.parametrize("name", NODE_CLASS_MAPPINGS)
def test_a_help_page_fits_its_panel(name, page):
    page.evaluate("saved => app.loadGraphData(saved)", dict(nodes=[], links=[], version=0.4))
    page.evaluate(
        """name => {
            const node = app.graph.add(LiteGraph.createNode(name));
            node.pos = [200, 200];
            app.canvas.selectItems([node]);
        }""",
        name,
    )
    panel = page.get_by_test_id("properties-panel")
    toggle_panel(page)
    panel.get_by_role("tab", name="Info").click()
    text = panel.locator(".markdown-content", has_text=NODE_CLASS_MAPPINGS[name].TITLE)
    too_wide = """root => [root, ...root.querySelectorAll("*")].some(
        each => each.clientWidth && each.scrollWidth > each.clientWidth + 1)"""
    assert not text.evaluate(too_wide)
    screenshot(page, f"help-{name}")
    toggle_panel(page)


def test_the_three_together(page, renderer):
    """The first screenshot, cropped to the nodes, is the README's."""
    inspect = node("InspectGGUF", gguf_name=T5)
    loader = node("CLIPLoaderGGUF", clip_name=T5, type="wan")
    tokenize = node("TokenizeGGUF", gguf_name="none", text="A (red:1.2) fox Ω", clip=["2", 0])
    graph = {
        "1": inspect | {"pos": [70, 190], "size": [600, 470]},
        "2": loader | {"pos": [690, 190], "size": [320, 154]},
        "3": tokenize | {"pos": [1030, 190], "size": [320, 470]},
    }
    build(page, graph)
    assert run(page) is None
    assert report(page, "stable_audio for Stable Audio") and report(page, "'▁red'")
    assert said(page, 2, having="does not fit")
    screenshot(page, "nodes")
