"""The templates and the API examples through comfy-cli's `comfy run`, on a real server."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from lazygguf.container import read_gguf
from lazygguf.loader import gguf_sd_loader
from support import marks
from support.controlnets import flux_instantx
from support.diffusion import lora_for
from support.files import Model, densified
from support.originals import FIXTURES, seeded
from support.server import TEMPLATES, install_stand_ins, serving_stand_ins, template_path, workflow
from support.vaes import vae_weights

pytestmark = marks.other_programs

# No telemetry, and no download of its notes on nodes.
OFFLINE = {"DO_NOT_TRACK": "1", "COMFY_NO_TELEMETRY": "1", "COMFY_CLI_NO_REMOTE_REFRESH": "1"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("comfy"):
        pytest.skip("comfy-cli's comfy is not on PATH")
    with serving_stand_ins(tmp_path_factory.mktemp("comfy_run")) as running:
        yield running


@pytest.fixture
def comfy_run(server, tmp_path):
    """Run a file as docs/headless.md does, and return the exit status and the last line's JSON."""

    def run(path):
        address = ("--host", "127.0.0.1", "--port", server.url.rpartition(":")[2])
        command = ["comfy", "run", "--workflow", path, "--wait", "--timeout", "3600", "--json"]
        command += address
        own_settings = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"), str(tmp_path))
        environment = os.environ | OFFLINE | own_settings | {"NO_PROXY": "127.0.0.1"}
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout.splitlines()[-1])

    return run


def test_the_inspect_template_as_it_is_shipped(server, comfy_run):
    """It names no file, so that it runs on the first one of whoever opens it."""
    shutil.copy(FIXTURES / "gemma2.gguf", server.base / "models/text_encoders/0.gguf")
    status, result = comfy_run(template_path("inspect"))
    assert status == 0, result
    (report,) = server.finish(result["data"]["prompt_id"])["outputs"]["1"]["text"]
    assert "text encoder, Gemma 2" in report


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "inspect"])
def test_a_template_as_it_is_shipped(name, server, comfy_run):
    install_stand_ins(server, name)
    status, result = comfy_run(template_path(name))
    assert status == 0, result
    sent = server.finish(result["data"]["prompt_id"])["prompt"][2]
    for number, expected in workflow(name).items():
        if expected["class_type"] == "SaveAsGGUF":  # It is muted until the user has sampled.
            assert number not in sent
            continue
        assert expected["inputs"].items() <= sent[number]["inputs"].items()
    (saved,) = (server.base / "output").glob(f"{name}_0*")
    with Image.open(saved) as picture:
        assert min(picture.size) >= 480 and np.asarray(picture).std() > 1


def test_a_failure_gives_a_status_and_our_message(server, comfy_run):
    install_stand_ins(server, "lumina2")
    path = server.base / "models/diffusion_models" / workflow("lumina2")["1"]["inputs"]["unet_name"]
    path.write_bytes(path.read_bytes()[:-5000])
    status, result = comfy_run(template_path("lumina2"))
    assert status == 1 and not result["ok"]
    assert path.name in result["error"]["message"] and "cut short" in result["error"]["message"]


def made_small(name, folder):
    graph, small = workflow(name), {"width": 64, "height": 64, "steps": 2}
    for node in graph.values():
        node["inputs"] |= {key: small[key] for key in small.keys() & node["inputs"].keys()}
    (folder / "small.json").write_text(json.dumps(graph))
    return folder / "small.json"


def test_the_other_api_examples_of_flux(server, comfy_run, tmp_path):
    install_stand_ins(server, "flux")
    models, output = server.base / "models", server.base / "output"
    flux = densified(gguf_sd_loader(models / "diffusion_models/flux1-dev-Q4_K_S.gguf")[0])
    save_file(flux, models / "diffusion_models/flux1-dev.safetensors")
    vae = {key: torch.atleast_1d(weight) for key, weight in vae_weights("taef1").items()}
    Model.of(vae).write(models / "vae/ae-Q8_0.gguf")
    lora = {key: torch.atleast_1d(each) for key, each in lora_for(flux, 1).items()}
    Model.of(lora).write(models / "loras/style.gguf")
    control = {key: seeded(key, tuple(each.shape)) for key, each in flux_instantx(4096).items()}
    Model.of(control).quantized().write(models / "controlnet/flux-canny-Q8_0.gguf")
    for name in ("flux_controlnet", "calibrate_and_save", "train_lora"):
        status, result = comfy_run(made_small(name, tmp_path))
        assert status == 0, result
        assert server.call(f"/lazygguf/warnings/{result['data']['prompt_id']}") == []
    assert len(list(output.glob("flux_controlnet_0*.png"))) == 1
    written = [read_gguf(path).metadata for path in output.glob("gguf/*.gguf")]
    assert {each.get("quantize.calibration") or each["general.type"] for each in written} == {
        "imatrix"
    }
    (trained,) = output.glob("loras/trained*.safetensors")
    assert len(written) == 2 and any(".lora_up." in key for key in load_file(trained))
