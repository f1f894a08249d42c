"""ComfyUI's front end in headless Chromium."""

import contextlib
import json
import shutil

import pytest

SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Notification.ShowVersionUpdates": False,
    "Comfy.VersionCompatibility.DisableWarnings": True,
}


@contextlib.contextmanager
def front_end(server):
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
        page = browser.new_page(viewport={"width": 1400, "height": 800})
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function(
            "Boolean(window.app?.graph && window.LiteGraph?.registered_node_types.KSampler)"
        )
        yield page
        browser.close()
