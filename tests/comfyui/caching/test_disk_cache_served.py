"""The disk cache on real servers: after a restart, between two of them, and filled in bulk."""

import contextlib
import subprocess
import sys

import pytest
from gguf import GGMLQuantizationType as Type

from support import marks, pack
from support.files import random_t5_base
from support.folders import captions
from support.places import COMFYUI
from support.server import DIFFERENCE, node, serving

pytestmark = marks.servers

# A node for these tests alone: a conditioning's bits, and how many layers the server has run.
OBSERVE = """
import hashlib, sys
layers = []
class Observe:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"conditioning": ("CONDITIONING",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    def run(self, conditioning):
        ((cond, _),) = conditioning
        digest = hashlib.sha256(cond.numpy().tobytes())
        return {"ui": {"bits": [digest.hexdigest()], "layers": [len(layers)]}}
class Watch:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"clip": ("CLIP",)}})
    RETURN_TYPES, FUNCTION = ("CLIP",), "run"
    def run(self, clip):
        sys.modules[type(clip).__module__[:-4] + "encode_progress"].reach = layers.append
        return (clip,)
NODE_CLASS_MAPPINGS = {"Observe": Observe, "Watch": Watch}
"""


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    model = random_t5_base()
    for name in [name for name in model.tensors if "attn_q" in name]:
        model.tensors[name] /= 8  # T5 leaves scaling its queries to the weights.
    return model.quantized(Type.Q8_0).write(tmp_path_factory.mktemp("t5") / "t5.gguf")


@contextlib.contextmanager
def server_with(t5, base, *options):
    (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
    (base / "custom_nodes/observe.py").write_text(OBSERVE)
    (base / "custom_nodes/difference.py").write_text(DIFFERENCE)
    with serving(base, ("--cpu", *options)) as server:
        if not (path := base / "models/text_encoders/t5.gguf").exists():
            path.write_bytes(t5.read_bytes())
        yield server


def graph_for(text):
    return {
        "loader": node("CLIPLoaderGGUF", clip_name="t5.gguf", type="stable_audio"),
        "watched": node("Watch", clip=["loader", 0]),
        "cache": node("CLIPCacheGGUF", clip=["watched", 0], max_size_gb=10),
        "text": node("CLIPTextEncode", text=text, clip=["cache", 0]),
        "result": node("Observe", conditioning=["text", 0]),
    }


def observed(server, text):
    result = server.run(graph_for(text))["result"]
    return result["bits"][0], result["layers"][0]


def test_a_restarted_server_and_a_second_one_run_no_layer(t5, tmp_path):
    with server_with(t5, tmp_path / "a") as first:
        fox, layers = observed(first, "a red fox")
        assert layers == 72
    folder = tmp_path / "a/user/__lazygguf_cache"
    (tmp_path / "paths.yaml").write_text(f"shared:\n  lazygguf_cache: {folder}\n")
    sharing = ("--extra-model-paths-config", tmp_path / "paths.yaml")
    with (
        server_with(t5, tmp_path / "a") as restarted,
        server_with(t5, tmp_path / "b", *sharing) as second,
    ):
        assert observed(restarted, "a red fox") == observed(second, "a red fox") == (fox, 0)
        cat, layers = observed(second, "a cat")
        assert cat != fox and layers == 72
        assert observed(restarted, "a cat") == (cat, 0)


def test_prompts_from_the_command_are_hits_in_a_workflow(t5, tmp_path):
    prompts = [*captions(7), "a (red:1.3) fox"]
    options = ["--comfyui", COMFYUI, "--type", "stable_audio", "--device", "cpu"]
    options += ["--output-dir", tmp_path / "out", "--cache-dir", tmp_path / "user/__lazygguf_cache"]
    subprocess.run([sys.executable, pack.ROOT, "encode", t5, *prompts, *options], check=True)
    with server_with(t5, tmp_path) as server:
        assert [observed(server, text)[1] for text in prompts] == [0] * len(prompts)
        for text in prompts:
            graph = graph_for(text) | {
                "own": node("CLIPTextEncode", text=text, clip=["loader", 0]),
                "result": node("Difference", a=["text", 0], b=["own", 0]),
            }
            assert server.run(graph)["result"]["error"][0] < 1e-5
