"""A real server on a real GPU, which alone has dynamic VRAM's allocator, streams and pinning.

The encoder is t5-base's shape with random Q4_K blocks, or the t5-base in LAZYGGUF_T5_BASE.
"""

import os
import re
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from lazygguf.cli.devices import default_device
from lazygguf.loader import gguf_clip_loader
from lazygguf.quantize.demo import PROMPT
from lazygguf.quantize.planning import Options
from lazygguf.quantize.sources import open_model
from lazygguf.quantize.write import quantize
from support import marks, sources
from support.diffusion import lora_for, weights_of
from support.files import Model, densified, random_t5_base
from support.server import DIFFERENCE, node, serving

pytestmark = [marks.servers, marks.oldest]

HAS_GPU = default_device() != "cpu"
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
GENERATED = "hiprtc" if torch.version.hip else "nvrtc" if torch.cuda.is_available() else "metal"

# A node for this test alone: the relative error of three steps of sampling.
SAMPLED_DIFFERENCE = """
import comfy.sample, comfy.supported_models, torch
comfy.supported_models.Flux.unet_extra_config = {"num_heads": 2}  # 0.8.0 gives every Flux 24.
def sample(model):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 16, 8, 8), (1, 5, 64), (1, 768)
    noise, text, pooled = (torch.randn(shape, generator=generator) for shape in shapes)
    prompt = [[text, {"pooled_output": pooled}]]
    return comfy.sample.sample(model, noise, 3, 1.0, "euler", "simple", prompt, prompt, 0 * noise)
class SampledDifference:
    INPUT_TYPES = classmethod(lambda cls: {"required": dict.fromkeys("ab", ("MODEL",))})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    def run(self, a, b):
        found, expected = sample(a), sample(b)
        return {"ui": {"error": [float((found - expected).norm() / expected.norm())]}}
NODE_CLASS_MAPPINGS = {"SampledDifference": SampledDifference}
"""

# Another: which of the pack's integer products encoded a prompt, and how often.
PRODUCTS = """
import collections, sys
class Products:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"clip": ("CLIP",), "text": ("STRING",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = ("CONDITIONING",), "run", True
    def run(self, clip, text):
        calls = collections.Counter()
        def count(frame, event, _):
            if event == "call" and frame.f_code.co_name == "linear":
                calls[type(frame.f_locals.get("self")).__name__] += 1
        sys.setprofile(count)
        try:
            conditioning = clip.encode_from_tokens_scheduled(clip.tokenize(text))
        finally:
            sys.setprofile(None)
        products = {name: count for name, count in calls.items() if name.endswith("Product")}
        return {"ui": {"products": [products]}, "result": (conditioning,)}
NODE_CLASS_MAPPINGS = {"Products": Products}
"""


@pytest.fixture(scope="module")
def t5_base(tmp_path_factory):
    if "LAZYGGUF_T5_BASE" in os.environ:
        return os.environ["LAZYGGUF_T5_BASE"]
    return random_t5_base().quantized(Type.Q4_K).write(tmp_path_factory.mktemp("t5") / "t5.gguf")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param([], id="default", marks=ON_A_GPU),
        pytest.param(["--gpu-only"], id="resident", marks=ON_A_GPU),
        pytest.param(["--novram"], id="offloaded", marks=ON_A_GPU),
        pytest.param(["--cpu"], id="cpu"),
    ],
)
def options(request):
    return request.param


@pytest.fixture(scope="module")
def server(options, tmp_path_factory):
    base = tmp_path_factory.mktemp("memory-mode")
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes/difference.py").write_text(DIFFERENCE)
    (base / "custom_nodes/sampled_difference.py").write_text(SAMPLED_DIFFERENCE)
    (base / "custom_nodes/products.py").write_text(PRODUCTS)
    with serving(base, [*options, "--fp32-unet", "--fp32-text-enc"]) as running:
        yield running
    shutil.rmtree(base)


def test_conditioning_equals_the_dense_encoders_on_the_cpu(options, server, t5_base):
    encoders = server.base / "models/text_encoders"
    shutil.copy(t5_base, encoders / "t5.gguf")
    save_file(densified(gguf_clip_loader(t5_base)), encoders / "t5.safetensors")
    as_t5 = {"type": "stable_audio"}
    graph = {"stock loader": node("CLIPLoader", clip_name="t5.safetensors", device="cpu", **as_t5)}
    for device in ("default", "cpu"):
        loader = node("CLIPLoaderGGUF", clip_name="t5.gguf", device=device, **as_t5)
        graph[f"{device} loader"] = loader
        graph[f"{device} result"] = node("Difference", a=[device, 0], b=["stock", 0])
    for text in ("a fox", "a red fox asleep on a mossy stone, in the first light of morning"):
        for name in ("default", "cpu", "stock"):
            graph[name] = node("CLIPTextEncode", text=text, clip=[f"{name} loader", 0])
        outputs = server.run(graph)
        assert outputs["default result"]["error"][0] < 1e-4
        assert outputs["cpu result"]["error"][0] < 1e-4
    assert not re.search("in place of the|Pin error", server.log())
    # By default, a Mac's text encoder runs on the CPU.
    if "--gpu-only" in options and not torch.xpu.is_available():
        assert f"{GENERATED} kernel on" in server.log()


def test_sampling_with_a_lora_equals_the_dense_models(server):
    model, models = (
        Model.of(weights_of("flux"), "flux").quantized(Type.Q8_0),
        server.base / "models",
    )
    model.write(models / "diffusion_models/m.gguf")
    save_file(model.dense(), models / "diffusion_models/m.safetensors")
    save_file(lora_for(weights_of("flux"), 1), models / "loras/l.safetensors")
    graph = {
        "a loader": node("UnetLoaderGGUF", unet_name="m.gguf"),
        "b loader": node("UNETLoader", unet_name="m.safetensors", weight_dtype="default"),
        "result": node("SampledDifference", a=["a", 0], b=["b", 0]),
    }
    for strength in (0, 1, -0.5, 0):
        lora = {"lora_name": "l.safetensors", "strength_model": strength}
        for name in "ab":
            graph[name] = node("LoraLoaderModelOnly", model=[f"{name} loader", 0], **lora)
        assert server.run(graph)["result"]["error"][0] < 1e-4
    assert not re.search("in place of the|Pin error|lora key not loaded", server.log())


def assert_int8_runs(name, options, server):
    """The prompt is long enough for a GPU's product."""
    graph = {"result": node("Difference", a=["int8", 0], b=["exact", 0])}
    for matmul in ("exact", "int8"):
        loader = node("CLIPLoaderGGUF", clip_name=name, type="stable_audio", matmul=matmul)
        graph[f"{matmul} loader"] = loader
        graph[matmul] = node("Products", clip=[f"{matmul} loader", 0], text=f"{PROMPT} " * 20)
    outputs = server.run(graph)
    assert outputs["exact"]["products"] == [{}]
    if "--cpu" not in options and "has no fast int8 kernel" in server.log():
        assert outputs["int8"]["products"] == [{}] and outputs["result"]["error"][0] < 1e-5
        pytest.skip("comfy-kitchen has no fast int8 kernel for this GPU")
    assert "and not int8" not in server.log()
    (products,) = outputs["int8"]["products"]
    assert list(products.values()) == [12 * 6]
    assert "--cpu" not in options or "CpuProduct" in products
    assert 1e-3 < outputs["result"]["error"][0] < 0.08


@pytest.mark.parametrize("options", [pytest.param([], marks=ON_A_GPU)], indirect=True)
def test_conditioning_in_int8_on_a_gpu(options, server, t5_base):
    shutil.copy(t5_base, server.base / "models/text_encoders/int8.gguf")
    assert_int8_runs("int8.gguf", options, server)


@marks.full_size
def test_real_t5_base_as_q4_k_m_runs_in_integers(options, server):
    path = server.base / "models/text_encoders/real.gguf"
    quantize(open_model(sources.t5_base()), str(path), Options("Q4_K_M"))
    assert_int8_runs(path.name, options, server)
