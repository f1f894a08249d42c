"""The reports of Inspect GGUF and Tokenize (GGUF), in both renderers."""

import shutil

import pytest

from support import marks
from support.browser import (
    MARKUP,
    WAN,
    build,
    encoding,
    node_boxes,
    report,
    run,
    said,
    saved_nodes,
    screenshot,
    serving_t5_base,
    set_value,
    settle,
    start,
    toggle_panel,
)
from support.files import Model
from support.originals import FIXTURES
from support.server import node

pytestmark = [marks.browser, pytest.mark.usefixtures("renderer")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_t5_base(tmp_path_factory.mktemp("reports")) as running:
        shutil.copy(FIXTURES / "qwen3.gguf", running.base / "models/text_encoders")
        yield running


def inspecting(name):
    return {"1": node("InspectGGUF", gguf_name=name) | {"size": [640, 440]}}


def tokenizing(**inputs):
    return encoding() | {
        "2": node("TokenizeGGUF", clip=["1", 0], **inputs),
        "3": node("PreviewAny", source=["2", 1]),
    }


def test_inspect_names_what_goes_with_a_diffusion_model_and_nothing_is_saved(page):
    build(page, inspecting(WAN))
    before = saved_nodes(page)
    assert run(page) is None
    text = " ".join(report(page, "Loads").split())
    assert "diffusion model, Wan" in text and "Loads: yes Damage: not checked" in text
    assert "Encoder: UMT5-XXL, in CLIPLoader (GGUF) Type: wan VAE: Wan 2.1's" in text
    screenshot(page, "inspect-diffusion")
    assert saved_nodes(page) == before and before[0]["widgets_values"] == [WAN]
    assert "lazygguf_report" not in str(before)
    sent = page.evaluate("async () => (await app.graphToPrompt()).output")
    assert sent["1"]["inputs"] == {"gguf_name": WAN}


def test_inspect_finds_a_misplaced_file_and_shows_its_text_as_text(page, server):
    model = Model.fixture("qwen3.5")
    model.metadata["general.name"] = MARKUP
    model.write(server.base / "models/checkpoints/stray.gguf")
    build(page, inspecting("stray.gguf"))
    assert run(page) is None
    text = report(page, MARKUP)
    assert "Move it to models/text_encoders" in text
    assert "no: this ComfyUI" in text and "Type:" not in text
    assert page.locator(".lazygguf-text :not(div)").count() == 0 and not page.evaluate("window.ran")
    screenshot(page, "inspect-misplaced")


def test_a_report_goes_with_its_file(page, server):
    models = server.base / "models/diffusion_models"
    path = shutil.copy(models / WAN, models / "copy.gguf")
    build(page, inspecting(WAN))
    assert run(page) is None and report(page, "Loads: yes")
    set_value(page, 1, "gguf_name", "copy.gguf")
    assert report(page, "Choose a file and press Run.")
    assert run(page) is None and report(page, "Loads: yes")
    path.write_bytes(path.read_bytes()[:-5000])
    assert run(page) is None and "cut short" in report(page, "Loads: no")
    screenshot(page, "inspect-cut-short")
    path.unlink()
    start(page)  # ComfyUI refuses it.
    assert report(page, "Choose a file and press Run.")


def test_no_count_stays_when_the_encoder_fails(page):
    build(page, tokenizing(text="a fox"))
    assert run(page) is None and report(page, "tokens reach")
    set_value(page, 1, "clip_name", "qwen3.gguf")
    assert run(page) and said(page, 1, "error")
    assert report(page) == "Press Run to see the tokens."


def test_a_long_report_scrolls_and_the_next_starts_at_its_top(page):
    build(page, tokenizing(text="a red fox " * 56))
    sizes, box = node_boxes(page), page.locator(".lazygguf-text:visible")
    assert run(page) is None and report(page, "281 tokens reach t5base")
    assert node_boxes(page)["2"] == sizes["2"] and sizes["2"]["height"] < 500
    screenshot(page, "tokenize-long")
    box.click()
    page.mouse.wheel(0, 1000)
    page.wait_for_function("box => box.scrollTop > 500", arg=box.element_handle())
    set_value(page, 2, "text", "a red cat " * 56)
    assert run(page) is None and report(page, "'▁cat'")
    assert box.evaluate("box => box.scrollTop") == 0


def test_the_properties_panel_neither_lists_nor_squeezes_a_report(page):
    build(page, inspecting(WAN))
    assert run(page) is None and report(page, "Loads: yes")
    box, panel = page.locator(".lazygguf-text:visible"), page.get_by_test_id("properties-panel")
    width = box.bounding_box()["width"]
    page.evaluate("app.canvas.selectItems([app.graph.getNodeById(1)])")
    toggle_panel(page)
    panel.get_by_text("gguf_name").first.wait_for()
    page.evaluate("app.canvas.setDirty(true, true)")
    settle(page)
    screenshot(page, "panel")
    found = box.bounding_box()["width"], panel.inner_text(), panel.locator("canvas").count()
    toggle_panel(page)
    assert found[0] == width > 580 and "lazygguf" not in found[1] and found[2] == 0


def test_with_clip_the_text_is_what_clip_text_encode_sends(page):
    prompt = "a {red|red} fox // with a comment\n/* and another */ 狐"
    graph = tokenizing(text=prompt, gguf_name="qwen3.gguf")
    build(page, graph | {"4": node("CLIPTextEncode", text=prompt, clip=["1", 0])})
    sent = page.evaluate("async () => (await app.graphToPrompt()).output")
    assert sent["2"]["inputs"]["text"] == sent["4"]["inputs"]["text"] == "a red fox \n 狐"
    assert run(page) is None
    text = report(page, "8 tokens reach t5base")
    assert "t5base cannot read them: 狐" in text  # Qwen's file has it.
    screenshot(page, "tokenize-clip")
    set_value(page, 2, "gguf_name", "none")
    assert run(page) is None and report(page, "reach") == text
    assert saved_nodes(page)[1]["widgets_values"] == ["none", prompt, True]


def test_without_clip_the_text_stands_as_it_is(page):
    build(page, {"1": node("TokenizeGGUF", gguf_name="qwen3.gguf", text="{a|b} 狐\n")})
    assert run(page) is None
    text = report(page, "'|'")
    assert "'<0xE7>'" in text and "'\\n'" in text and "Ċ" not in text and "Connect clip" in text
    screenshot(page, "tokenize-bytes")
