"""A real ComfyUI server on the loopback address, with the pack installed."""

import contextlib
import json
import os
import shutil
import sys

import pytest
from PIL import Image

from .loopback import LoopbackServer
from .pack import ROOT, copy_pack
from .places import COMFYUI

PACK_FOLDER = "ComfyUI-lazy.gguf"
# Each template's twin in docs/api, and its name in the editor.
TEMPLATES = {
    "flux": "Flux.1 dev text to image (GGUF)",
    "flux2_klein": "Flux.2 Klein 4B text to image (GGUF)",
    "hidream": "HiDream-I1 Fast text to image (GGUF)",
    "inspect": "What is this GGUF file",
    "lumina2": "Lumina 2 text to image (GGUF)",
    "qwen_image_edit": "Qwen-Image-Edit image editing (GGUF)",
    "sd3": "SD3.5 Medium text to image (GGUF)",
    "wan": "Wan 2.1 text to video (GGUF)",
    "z_image": "Z-Image Turbo text to image (GGUF)",
    "z_image_cache_int8": "Z-Image Turbo with the disk cache and int8 (GGUF)",
    "z_image_calibrate": "Z-Image Turbo, calibrated and saved as GGUF",
}
# The folder of models for each kind of input.
FOLDERS = {
    "unet": "diffusion_models",
    "vae": "vae",
    "clip": "text_encoders",
    "mmproj": "text_encoders",
    "gguf": "text_encoders",
    "lora": "loras",
    "control": "controlnet",
}

# A node for the tests alone: the relative error of a conditioning.
DIFFERENCE = """
class Difference:
    INPUT_TYPES = classmethod(lambda cls: {"required": dict.fromkeys("ab", ("CONDITIONING",))})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    def run(self, a, b):
        found, expected = a[0][0].cpu(), b[0][0].cpu()
        return {"ui": {"error": [float((found - expected).norm() / expected.norm())]}}
NODE_CLASS_MAPPINGS = {"Difference": Difference}
"""

# Another, which writes small models under the names that a template asks for.
STAND_INS = f"""
import pathlib, sys, folder_paths
class StandIns:
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{"template": ("STRING",)}}}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    def run(self, template):
        if "support" not in sys.modules:
            sys.path.append({str(ROOT / "tests")!r})
            __import__("support.pack").pack.import_pack()
        from support.stand_ins import install
        return {{"ui": {{"lacks": [install(template, pathlib.Path(folder_paths.models_dir))]}}}}
NODE_CLASS_MAPPINGS = {{"StandIns": StandIns}}
"""


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def workflow(name):
    return json.loads((ROOT / f"docs/api/{name}.json").read_text())


def template_path(name):
    return ROOT / f"example_workflows/{TEMPLATES[name]}.json"


def files_of(name):
    """Each file that the API twin asks for, and its folder."""
    inputs = (item for entry in workflow(name).values() for item in entry["inputs"].items())
    keys = (
        "unet_name",
        "vae_name",
        "clip_name",
        "mmproj",
        "gguf_name",
        "lora_name",
        "control_net_",
    )
    return {value: FOLDERS[key.split("_")[0]] for key, value in inputs if key.startswith(keys)}


class Server(LoopbackServer):
    def submit(self, graph):
        return self.call("/prompt", {"prompt": graph})["prompt_id"]

    def finish(self, prompt):
        return self.until(lambda: self.call(f"/history/{prompt}").get(prompt))

    def run(self, graph):
        """The outputs by node id."""
        result = self.finish(self.submit(graph))
        assert result["status"]["status_str"] == "success", result["status"]["messages"][-1]
        return result["outputs"]

    def failure(self, graph):
        kind, details = self.finish(self.submit(graph))["status"]["messages"][-1]
        assert kind == "execution_error"
        return details["exception_message"]


@contextlib.contextmanager
def serving(base, options=("--cpu",), pack_folder=PACK_FOLDER):
    copy_pack(base / "custom_nodes" / pack_folder)
    for folder in (
        "models/text_encoders",
        "models/diffusion_models",
        "models/loras",
        "models/vae",
        "models/controlnet",
        "input",
        "user",
    ):
        (base / folder).mkdir(parents=True, exist_ok=True)
    command = [sys.executable, COMFYUI / "main.py", "--listen", "127.0.0.1", "--disable-api-nodes"]
    command += ["--base-directory", base, "--database-url", f"sqlite:///{base / 'user/comfyui.db'}"]
    if front_end := os.environ.get("COMFYUI_FRONT_END_PATH"):
        command += ["--front-end-root", front_end]
    with Server.started([*command, *options], base) as server:
        server.until(lambda: server.call("/system_stats"))
        yield server


@contextlib.contextmanager
def serving_stand_ins(base):
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes/stand_ins.py").write_text(STAND_INS)
    # Templates share file names, and each has configs of its own.
    with serving(base, ("--cpu", "--cache-none")) as running:
        Image.radial_gradient("L").convert("RGB").save(base / "input/example.png")
        yield running
    shutil.rmtree(base)


def install_stand_ins(server, template):
    (lacks,) = server.run({"1": node("StandIns", template=template)})["1"]["lacks"]
    if lacks:
        pytest.skip(lacks)
