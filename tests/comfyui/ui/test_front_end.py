"""What a user sees of the nodes, in ComfyUI's real front end."""

import json
import shutil

import pytest

from lazygguf import NODE_CLASS_MAPPINGS
from lazygguf.quantize.demo import write_gguf
from support import marks
from support.browser import build, run, screenshot, toggle_panel, wait_until_ready
from support.diffusion import weights_of
from support.files import Model
from support.originals import FIXTURES, projector_of
from support.places import from_hub
from support.server import node, serving

pytestmark = marks.browser

T5, WAN = "t5-base-Q8_0.gguf", "wan-Q8_0.gguf"
MARKUP = "<img src=x onerror='window.ran=1'> **bold** [a](https://b)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("front-end")
    (base / "custom_nodes/ComfyUI-MultiGPU").mkdir(parents=True)  # The cause of a warning at start.
    encoders = base / "models/text_encoders"
    encoders.mkdir(parents=True)
    folder = from_hub("google-t5/t5-base", "config.json", "tokenizer.json", "model.safetensors")
    write_gguf(folder, encoders / T5)
    Model.of(weights_of("wan"), "wan").quantized().write(base / "models/diffusion_models" / WAN)
    shutil.copy(FIXTURES / "qwen3.gguf", encoders)
    shutil.copy(projector_of("gemma3"), encoders / "eyes.gguf")
    # In a folder whose name has a dot, the editor finds no help pages.
    with serving(base, pack_folder="lazygguf") as running:
        yield running
    shutil.rmtree(base)


def shown(page, kind="text"):
    others = "" if kind == "error" else ":not(.lazygguf-error)"
    element = page.locator(f".lazygguf-{kind}{others}:visible").first
    element.wait_for()
    return element.inner_text()


def values_in_menu(page, name):
    script = "name => app.graph.nodes[0].widgets.find(w => w.name == name).options.values"
    return page.evaluate(script, name)


def encoding(type_name, text="a red fox"):
    return {
        "1": node("CLIPLoaderGGUF", clip_name=T5, type=type_name),
        "2": node("CLIPTextEncode", text=text, clip=["1", 0]),
    }


def sampling_wan_with_t5_base():
    sampler = dict(model=["3", 0], positive=["2", 0], negative=["2", 0], latent_image=["4", 0])
    return encoding("wan") | {
        "3": node("UnetLoaderGGUF", unet_name=WAN) | {"pos": [100, 480]},
        "4": node("EmptyHunyuanLatentVideo", width=64, height=64, length=1) | {"pos": [100, 600]},
        "5": node("KSampler", steps=1, **sampler) | {"pos": [510, 420]},
        "6": node("PreviewAny", source=["5", 0]) | {"pos": [920, 600]},
    }


def test_a_warning_from_the_start_of_comfyui_is_shown(page):
    page.get_by_text("ComfyUI-MultiGPU offers its GGUF loaders only if").wait_for()
    screenshot(page, "startup-warning")
    page.evaluate("() => app.extensionManager.toast.removeAll()")


def test_inspect_alone_detects_a_diffusion_model_and_names_what_goes_with_it(page):
    build(page, {"1": node("InspectGGUF", gguf_name=WAN)})
    assert run(page) is None
    report = " ".join(shown(page).split())
    assert "diffusion model, Wan" in report and "Loads: yes" in report
    assert "Encoder: UMT5-XXL, in CLIPLoader (GGUF) Type: wan VAE: Wan 2.1's" in report
    screenshot(page, "inspect-diffusion")
    saved = page.evaluate("async () => await app.graphToPrompt()")
    assert saved["workflow"]["nodes"][0]["widgets_values"] == [WAN]
    assert saved["output"]["1"]["inputs"] == {"gguf_name": WAN}


def test_inspect_finds_a_misplaced_file_and_shows_its_text_as_text(page, server):
    model = Model.fixture("qwen3.5")
    model.metadata["general.name"] = MARKUP
    model.write(server.base / "models/checkpoints/stray.gguf")
    build(page, {"1": node("InspectGGUF", gguf_name="stray.gguf")})
    assert "stray.gguf" in values_in_menu(page, "gguf_name") and run(page) is None
    report = shown(page)
    assert MARKUP in report and "Move it to models/text_encoders" in report
    assert "no: this ComfyUI" in report and "Type:" not in report
    assert page.locator(".lazygguf-text :not(div)").count() == 0 and not page.evaluate("window.ran")
    screenshot(page, "inspect-misplaced")


def test_a_wrong_type_is_pointed_out_on_the_loader_and_at_the_sampler(page, server):
    build(page, sampling_wan_with_t5_base())
    size = page.evaluate("[...app.graph.getNodeById(1).size]")
    assert run(page).startswith(f"{WAN}: the text encoder does not fit this model. For Wan, load")
    assert "the text encoder does not fit this model" in shown(page, "error")
    warning = shown(page, "warnings")
    assert f"the type wan does not fit {T5}" in warning and "set type to stable_audio" in warning
    assert warning.removeprefix("⚠ ") in server.log()
    screenshot(page, "wrong-type")
    assert page.evaluate("app.graph.serialize().nodes.find(node => node.id == 1).size") == size

    # The loader is cached now, and the page has forgotten.
    page.reload()
    wait_until_ready(page)
    page.evaluate("() => app.extensionManager.toast.removeAll()")
    build(page, sampling_wan_with_t5_base())
    loads = server.log().count(f"{T5}: T5")
    assert run(page) and shown(page, "warnings") == warning
    assert server.log().count(f"{T5}: T5") == loads

    page.evaluate("() => { app.graph.getNodeById(1).widgets[1].value = 'stable_audio'; }")
    assert "does not fit this model" in run(page)
    page.locator(".lazygguf-warnings:not(.lazygguf-error)").wait_for(state="detached")
    assert page.evaluate("[...app.graph.getNodeById(1).size]") == size


def test_an_error_shows_its_remedy_on_the_node_and_in_the_panel(page, server):
    shutil.copy(
        server.base / "models/diffusion_models" / WAN, server.base / "models/text_encoders/w.gguf"
    )
    graph = encoding("wan") | {"3": node("PreviewAny", source=["2", 0]) | {"pos": [510, 420]}}
    graph["1"]["inputs"]["clip_name"] = "w.gguf"
    build(page, graph)
    assert run(page) and "load it with Unet Loader (GGUF)" in shown(page, "error")
    page.get_by_test_id("error-overlay-see-errors").click()
    panel = page.get_by_test_id("properties-panel")
    panel.get_by_text("lazygguf.errors.GGUFError: w.gguf: ").first.wait_for()
    screenshot(page, "error-panel")
    toggle_panel(page)
    page.evaluate("name => { app.graph.getNodeById(1).widgets[0].value = name; }", T5)
    assert run(page) is None and page.locator(".lazygguf-error").count() == 0


def test_tokenize_shows_text_and_the_encoders_count(page):
    build(page, {"1": node("TokenizeGGUF", gguf_name="qwen3.gguf", text="a 狐\n")})
    assert run(page) is None
    assert "'<0xE7>'" in shown(page) and "'\\n'" in shown(page) and "Ċ" not in shown(page)
    screenshot(page, "tokenize-bytes")
    graph = encoding("stable_audio")
    graph["2"] = node("TokenizeGGUF", gguf_name=T5, text="a (red:1.2) 狐", clip=["1", 0])
    build(page, graph)
    assert run(page) is None
    assert "6 tokens reach t5base" in shown(page) and "cannot read them: 狐" in shown(page)
    screenshot(page, "tokenize-clip")


def test_a_long_encode_shows_its_progress(page):
    graph = encoding("stable_audio", "fox " * 400) | {"3": node("PreviewAny", source=["2", 0])}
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
    graph = encoding("lumina2") | {"3": node("PreviewAny", source=["2", 0])}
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


def overview():
    return {
        "1": node("InspectGGUF", gguf_name=T5) | {"pos": [80, 210], "size": [640, 440]},
        "2": node("CLIPLoaderGGUF", clip_name=T5, type="wan")
        | {"pos": [740, 210], "size": [290, 130]},
        "3": node("TokenizeGGUF", gguf_name=T5, text="A (red:1.2) fox 狐", clip=["2", 0])
        | {"pos": [1070, 210], "size": [320, 440]},
    }


@pytest.mark.parametrize("vue_nodes", [False, True])
def test_the_three_together_in_either_renderer(vue_nodes, page):
    """The first screenshot, cropped to the nodes, is the README's."""
    set_renderer = "on => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)"
    page.evaluate(set_renderer, vue_nodes)
    build(page, overview())
    assert run(page) is None
    for text in ("stable_audio for Stable Audio", "does not fit", "'▁red'"):
        page.locator(".lazygguf-text:visible", has_text=text).first.wait_for()
    screenshot(page, "vue-nodes" if vue_nodes else "nodes")
    page.evaluate(set_renderer, False)
