"""What CLIP Disk Cache (GGUF) and Save as GGUF show and offer, in both renderers."""

import os
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from lazygguf.storage.sizes import size_text
from support import marks
from support.browser import (
    T5,
    WAN,
    build,
    encoding,
    execute,
    finish,
    report,
    run,
    said,
    saved_nodes,
    screenshot,
    serving_t5_base,
    set_value,
    start,
)
from support.server import node

pytestmark = [marks.browser, pytest.mark.usefixtures("renderer")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_t5_base(tmp_path_factory.mktemp("cache-and-saving")) as running:
        yield running


@pytest.fixture
def folder(server):
    """The cache's folder, empty."""
    shutil.rmtree(path := server.base / "user/__lazygguf_cache", ignore_errors=True)
    path.mkdir()
    return path


def caching(text):
    return encoding() | {
        "2": node("CLIPTextEncode", text=text, clip=["4", 0]),
        "4": node("CLIPCacheGGUF", clip=["1", 0]) | {"pos": [100, 430]},
    }


def test_the_cache_tells_hits_from_misses_and_is_emptied_after_a_confirmation(
    page, server, folder, renderer
):
    build(page, caching(f"a fox in {renderer}"))
    before = saved_nodes(page)
    assert report(page, f"0 entries, 0 B in {folder}").startswith("No encode yet")
    assert run(page) is None
    (entry,) = folder.glob("*.safetensors")
    expected = f"1 entry, {size_text(entry.stat().st_size)} in {folder}"
    assert report(page, "1 entry").splitlines() == [
        "Last encode: miss",
        "Limit: 10.00 GB",
        expected,
    ]
    assert saved_nodes(page)[3] == before[3]
    set_value(page, 2, "text", f"a  fox in {renderer}")  # The same tokens.
    assert run(page) is None and report(page, "Last encode: hit").endswith(expected)
    screenshot(page, "cache")

    others = [folder / "notes.txt", folder / "lora.safetensors", folder / f"{'a' * 64}.safetensors"]
    for path in others:
        save_file({"weight": torch.ones(4)}, path)
    for answer in ("Cancel", "Confirm"):
        assert entry.exists()
        page.get_by_role("button", name="Empty the cache").click()
        page.get_by_text("This removes 1 entry").wait_for()
        screenshot(page, "cache-confirmation")
        page.get_by_role("dialog").get_by_role("button", name=answer).click()
        page.get_by_text("Empty the disk cache?").wait_for(state="detached")
    assert report(page, "0 entries") and not entry.exists()
    assert all(path.exists() for path in others)


def test_the_cache_counts_all_encodes_of_a_run(page, folder, renderer):
    """The two texts have the same tokens."""
    graph = caching(f"an owl in {renderer}")
    graph["5"] = node("CLIPTextEncode", text=f"an  owl in {renderer}", clip=["4", 0])
    build(page, graph | {"6": node("PreviewAny", source=["5", 0])})
    assert run(page) is None and report(page, "Last 2 encodes: 1 miss, 1 hit")


def test_a_lower_limit_needs_no_miss(page, folder, renderer):
    build(page, caching(f"a cat in {renderer}"))
    assert run(page) is None and report(page, "1 entry")
    for _ in range(2):  # The second time, ComfyUI may still have the node's output.
        old = folder / f"{'0' * 64}.safetensors"
        old.write_bytes(bytes(20_000_000))
        os.utime(old, (0, 0))
        set_value(page, 4, "max_size_gb", 1)
        assert run(page) is None and old.exists()
        set_value(page, 4, "max_size_gb", 0.01)
        assert run(page) is None and not old.exists()
        assert report(page, "1 entry").startswith("Last encode: hit\nLimit: 10.00 MB")


def saving(**inputs):
    return {
        "1": node("UnetLoaderGGUF", unet_name=WAN),
        "2": node("SaveAsGGUF", model=["1", 0], **inputs) | {"size": [440, 460]},
    }


def test_a_saved_file_loads_after_a_refresh_and_is_saved_again_once_it_is_moved(page, server):
    build(page, saving(type="Q4_0"))
    assert run(page) is None
    line = report(page, "Press R, and choose")
    name = re.fullmatch(r"gguf/(\S+), .*\. Press R, and choose \1 in Unet Loader \(GGUF\)\.", line)[
        1
    ]
    screenshot(page, "saved")
    execute(page, "Comfy.RefreshNodeDefinitions")
    assert name in page.evaluate("app.graph.getNodeById(1).widgets[0].options.values")
    shutil.move(server.base / "output/gguf" / name, server.base / "models/diffusion_models")
    assert run(page) is None
    again = report(page, "Press R, and choose").split(",")[0]
    assert name not in again and (server.base / "output" / again).is_file()
    set_value(page, 1, "unet_name", again.removeprefix("gguf/"))
    set_value(page, 2, "type", "F16")
    assert run(page) is None and report(page, "_F16_")


def test_a_date_in_the_prefix_and_a_name_that_windows_cannot_hold(page, server):
    build(page, saving(filename_prefix="gguf/%date:yyyy%/%year%"))
    assert run(page) is None
    assert re.match(r"gguf/(20\d\d)/\1_Q4_K_M_", report(page, "Press R, and choose"))
    set_value(page, 2, "filename_prefix", "gguf/what?")
    assert run(page) and said(page, 2, "error", "Windows allows no ? in a name")
    assert report(page) == "Press Run to save."
    screenshot(page, "bad-prefix")


def test_a_cancelled_save_names_what_it_finished(page, server, renderer):
    """The small model is written first. Calibrating the encoder would take minutes."""
    graph = saving(filename_prefix=f"gguf/{renderer}", clip=["3", 0], calibrate=True)
    graph["3"] = node("CLIPLoaderGGUF", clip_name=T5, type="stable_audio") | {"pos": [100, 400]}
    build(page, graph)
    start(page)
    (path,) = server.until(lambda: list(server.base.glob(f"output/gguf/{renderer}_*.gguf")))
    execute(page, "Comfy.Interrupt")
    finish(page)
    assert said(page, 2, having=f"the save was stopped, but had finished gguf/{path.name}")
    assert list(path.parent.glob(f"{renderer}_*")) == [path] and not list(path.parent.glob(".*"))
    screenshot(page, "cancelled")
