"""Each warning and error is on its node for as long as it is true, in both renderers."""

import shutil

import pytest

from lazygguf.container import read_gguf
from support import marks
from support.browser import (
    MARKUP,
    NOTE_CHANGES,
    T5,
    WAN,
    build,
    callout,
    encoding,
    execute,
    finish,
    node_boxes,
    overlapping,
    report,
    run,
    said,
    saved_nodes,
    screenshot,
    serving_t5_base,
    set_value,
    settle,
    signs,
    start,
    toggle_panel,
    wait_until_ready,
)
from support.holes import overwrite, with_a_small_hole
from support.server import node

pytestmark = [marks.browser, pytest.mark.usefixtures("renderer")]

ZEROED, HOLED = "zeroed.gguf", "holed.gguf"
WRONG_TYPE = "the type wan does not fit"

# A node for these tests alone. It holds a run up until a file appears.
GATE = """
import os, time
class Gate:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"clip": ("CLIP",)}})
    IS_CHANGED = classmethod(lambda cls, clip: time.time())
    RETURN_TYPES, FUNCTION = ("CLIP",), "run"
    def run(self, clip):
        while not os.path.exists("open"):
            time.sleep(0.02)
        os.remove("open")
        return (clip,)
NODE_CLASS_MAPPINGS = {"Gate": Gate}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("messages")
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes/gate.py").write_text(GATE)
    with serving_t5_base(base) as running:
        encoders, wan = base / "models/text_encoders", base / "models/diffusion_models" / WAN
        shutil.copy(wan, encoders / "w.gguf")
        table = read_gguf(encoders / T5).tensors["token_embd.weight"]
        half = bytes(table.nbytes // 2)
        overwrite(shutil.copy(encoders / T5, encoders / ZEROED), table.offset, half)
        with_a_small_hole(shutil.copy(encoders / T5, encoders / HOLED))
        yield running


def sampling_wan(file=T5):
    """The loaders lie as close as in the Wan template."""
    sampler = dict(model=["4", 0], positive=["2", 0], negative=["2", 0], latent_image=["5", 0])
    graph = encoding("wan", file=file)
    graph["1"]["pos"] = [100, 340]
    return graph | {
        "3": node("PreviewAny", source=["6", 0]) | {"pos": [920, 620]},
        "4": node("UnetLoaderGGUF", unet_name=WAN) | {"pos": [100, 190]},
        "5": node("EmptyHunyuanLatentVideo", width=64, height=64, length=1) | {"pos": [100, 590]},
        "6": node("KSampler", steps=1, control_after_generate="fixed", **sampler)
        | {"pos": [510, 420]},
    }


def test_two_warnings_and_then_an_error(page, server):
    build(page, sampling_wan(ZEROED))
    before = saved_nodes(page)
    assert "the text encoder does not fit this model" in run(page)
    wrong_type, damage = said(page, 1)
    assert ZEROED in damage and "token_embd" in damage and WRONG_TYPE in wrong_type
    assert wrong_type in server.log()
    assert said(page, 6, "error", f"{WAN}: the text encoder does not fit this model. For Wan, load")
    assert signs(page) == ["1", "6"]
    screenshot(page, "two-warnings")
    after = saved_nodes(page)
    after[5]["size"] = before[5]["size"]  # Nodes 2.0 gives a failed node a footer of its own.
    assert after == before


def test_an_error_after_a_warning_on_one_node(page):
    graph = {
        "1": node("CLIPLoaderGGUF", clip_name=T5, type="stable_audio"),
        "2": node("SaveAsGGUF", filename_prefix=MARKUP, prompts="a fox", clip=["1", 0]),
    }
    build(page, graph)
    assert run(page)
    assert said(page, 2, "error", MARKUP) and said(page, 2, having="calibrate is off")
    assert page.locator(".lazygguf-card :is(img, a, strong)").count() == 0
    assert not page.evaluate("window.ran")
    screenshot(page, "error-after-warning")


def test_an_error_is_in_the_panel_too_and_goes_with_its_cause(page):
    build(page, encoding(file="w.gguf"))
    assert run(page) and said(page, 1, "error", "load it with Unet Loader (GGUF)")
    page.get_by_test_id("error-overlay-see-errors").click()
    panel = page.get_by_test_id("properties-panel")
    panel.get_by_text("lazygguf.errors.GGUFError: w.gguf: ").first.wait_for()
    screenshot(page, "error-panel")
    toggle_panel(page)
    set_value(page, 1, "clip_name", T5)
    assert signs(page) == []
    assert run(page) is None and signs(page) == []


def active_tab(page):
    return page.evaluate_handle("app.extensionManager.workflow.activeWorkflow")


def switch_to(page, tab):
    name = page.evaluate("tab => tab.filename", tab)
    page.locator(".workflow-tab").get_by_text(name, exact=True).click()
    page.mouse.move(600, 740)  # A tab's preview would cover Run.
    page.wait_for_function("tab => app.extensionManager.workflow.activeWorkflow == tab", arg=tab)
    settle(page)


def test_messages_stay_with_their_workflows_tab(page, server):
    """The other tab has the same nodes under the same ids."""
    graph = encoding("wan") | {
        "2": node("Gate", clip=["1", 0]),
        "3": node("TokenizeGGUF", text="a fox", clip=["2", 0]),
        "4": node("SaveAsGGUF", prompts=["3", 0], filename_prefix="../x", clip=["2", 0]),
    }
    graph["4"]["pos"] = [510, 300]
    build(page, graph)
    other = active_tab(page)
    build(page, graph)
    running = active_tab(page)
    start(page)
    try:
        said(page, 1, having=WRONG_TYPE)
        switch_to(page, other)
    finally:
        (server.base / "open").touch()
    assert "leads out of the output folder" in finish(page)
    assert signs(page) == [] and report(page, "Press Run to see the tokens.")
    screenshot(page, "other-tab")
    switch_to(page, running)
    assert said(page, 1, having=WRONG_TYPE) and said(page, 4, "error", "leads out")
    assert report(page, "tokens reach t5base")
    screenshot(page, "own-tab")


def test_an_undo_keeps_messages_and_brings_back_those_that_hold_again(page):
    build(page, encoding("wan") | {"3": node("TokenizeGGUF", text="a fox", clip=["1", 0])})
    assert run(page) is None and said(page, 1, having=WRONG_TYPE)
    set_value(page, 2, "text", "a cat")
    set_value(page, 1, "type", "stable_audio")
    assert signs(page) == []
    for value in ("a cat", "a red fox"):
        page.keyboard.press("Control+z")
        page.wait_for_function(
            """text => app.graph.getNodeById(1)?.widgets[1].value == "wan"
                && app.graph.getNodeById(2).widgets[0].value == text
                && !app.extensionManager.workflow.activeWorkflow.changeTracker._restoringState""",
            arg=value,
        )
        assert said(page, 1, having=WRONG_TYPE) and report(page, "tokens reach t5base")
    set_value(page, 3, "text", "a red fox")
    assert run(page) is None and report(page, "'▁red'")
    screenshot(page, "after-undo")


def test_a_cached_loader_repeats_its_warning_to_a_reloaded_page(page, server):
    build(page, encoding("wan"))
    assert run(page) is None
    warnings, loads = said(page, 1), server.log().count(f"{T5}: T5")
    page.reload()
    wait_until_ready(page)
    build(page, encoding("wan"))
    assert run(page) is None and said(page, 1) == warnings
    assert server.log().count(f"{T5}: T5") == loads


def test_damage_that_an_encode_finds_stays_on_the_loader(page):
    build(page, encoding(file=HOLED))
    for text in ("a fox", "a cat", "a cat"):
        set_value(page, 2, "text", text)
        assert run(page) is None
        assert said(page, 1, having="may be damaged") and signs(page) == ["1"]
    screenshot(page, "late-damage")


def test_that_nothing_is_cached_stays_said(page, server, command):
    encoders = server.base / "models/text_encoders"
    if not (encoders / "t5.safetensors").exists():
        assert command("export", encoders / T5, "-o", encoders / "t5.safetensors")[0] == 0
    graph = encoding() | {
        "1": node("CLIPLoader", clip_name="t5.safetensors", type="stable_audio"),
        "2": node("CLIPTextEncode", text="", clip=["4", 0]),
        "4": node("CLIPCacheGGUF", clip=["1", 0]) | {"pos": [100, 400]},
    }
    build(page, graph)
    for text in ("a fox", "a cat"):
        set_value(page, 2, "text", text)
        assert run(page) is None
        assert said(page, 4, having="nothing is cached") and report(page, "Nothing is cached")
    screenshot(page, "nothing-cached")


def frame_is_on(page, node_id):
    box = node_boxes(page)[str(node_id)]
    frame = callout(page, node_id).locator(".lazygguf-frame").bounding_box()
    return all(abs(frame[key] - box[key]) < 4 for key in ("x", "y", "width"))


@pytest.mark.parametrize(
    "change",
    [
        "app.canvas.selectItems([app.graph.getNodeById(1)]); app.extensionManager.command"
        ".execute('Comfy.Canvas.ToggleSelectedNodes.Collapse')",
        "app.canvas.ds.changeScale(0.25, [600, 400]); app.canvas.setDirty(true, true)",
    ],
    ids=["collapsed", "zoomed out"],
)
def test_a_small_node_has_a_sign_that_opens_its_card(change, page):
    build(page, encoding("wan"))
    assert run(page) is None and said(page, 1) and frame_is_on(page, 1)
    page.evaluate(f"() => {{ {change} }}")
    card, sign = (callout(page, 1).locator(f".lazygguf-{name}") for name in ("card", "sign"))
    card.wait_for(state="hidden")
    assert sign.inner_text() == "⚠ 1" and sign.bounding_box()["height"] >= 16
    screenshot(page, "collapsed" if "Collapse" in change else "zoomed-out")
    assert frame_is_on(page, 1)
    sign.click()
    assert said(page, 1, having=WRONG_TYPE)
    card.get_by_title("Close").click()
    card.wait_for(state="hidden")


def test_a_subgraph_shows_the_warnings_from_inside_it(page):
    build(page, encoding("wan"))
    page.evaluate("app.canvas.selectItems([app.graph.getNodeById(1)])")
    execute(page, "Comfy.Graph.ConvertToSubgraph")
    page.evaluate(NOTE_CHANGES)
    outer = page.evaluate("app.graph.nodes.find(node => node.subgraph).id")
    assert run(page) is None
    assert said(page, outer, having=f"CLIPLoader (GGUF): {WRONG_TYPE}")
    screenshot(page, "subgraph")
    holder = page.evaluate_handle("id => app.graph.getNodeById(id)", outer)
    holder.evaluate("node => app.canvas.openSubgraph(node.subgraph, node)")
    page.wait_for_function("app.canvas.graph != app.rootGraph")
    inner = page.evaluate("app.canvas.graph.nodes[0].id")
    assert said(page, inner)[0].startswith(WRONG_TYPE)
    screenshot(page, "in-subgraph")


def test_no_message_covers_another_or_a_report(page):
    graph = {
        str(n): node("CLIPLoaderGGUF", clip_name=ZEROED, type=type_name)
        | {"pos": [470, 10 + 160 * n], "size": [380, 130]}
        for n, type_name in enumerate(("wan", "mochi", "ltxv"), 1)
    }
    graph |= {
        str(n + 3): node("PreviewAny", source=[str(n), 0]) | {"pos": [1300, 200 * n]}
        for n in (1, 2, 3)
    }
    graph["7"] = node("InspectGGUF", gguf_name=T5) | {"pos": [70, 170], "size": [380, 300]}
    build(page, graph)
    assert run(page) is None and all(said(page, n) for n in (1, 2, 3))
    screenshot(page, "crowded")
    boxes = {"report": node_boxes(page)["7"]} | {
        (n, part): callout(page, n).locator(f".lazygguf-{part}").bounding_box()
        for n in (1, 2, 3)
        for part in ("card", "sign")
    }
    assert overlapping(boxes) == []
