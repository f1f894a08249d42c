"""Other people's packs on a real server. Each result is held against stock nodes on dense weights.

They need COMFYUI_PACKS_PATH, and their own requirements installed.
"""

import contextlib
import shutil

import pytest
from comfy.ldm.wan.model import VaceWanModel
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from lazygguf.loader import gguf_clip_loader
from support import marks
from support.diffusion import BUILD, lora_for, weights_of
from support.files import Model, densified, error, random_t5_base
from support.originals import seeded
from support.places import other_pack
from support.server import DIFFERENCE, PACK_FOLDER, node, serving
from support.versions import COMFYUI_VERSION, TESTED

PACKS = ("ComfyUI-KJNodes", "ComfyUI-MultiGPU", "ComfyUI-Lora-Manager", "rgthree-comfy")
LORAS = {"a.safetensors": 0.8, "b.safetensors": -0.5}
DISTORCH_RAN = "DisTorch loading completed"

pytestmark = [
    marks.other_programs,
    pytest.mark.skipif(
        COMFYUI_VERSION < TESTED,
        reason="today's packs need a newer ComfyUI",
    ),
]

# A conditioning for Wan. It also keeps the server offline, since Lora-Manager calls out at start.
HELPER = """
import sys, torch
class Prompt:
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"
    def run(self):
        return ([[torch.randn(1, 5, 4096, generator=torch.Generator().manual_seed(1)), {}]],)
NODE_CLASS_MAPPINGS = {"Prompt": Prompt}
def stay_offline(event, arguments):
    if event == "socket.connect" or event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise OSError("this server is offline")
sys.addaudithook(stay_offline)
"""


def vace_module():
    sizes = dict(dim=128, ffn_dim=256, num_heads=1, num_layers=2, vace_layers=1, vace_in_dim=96)
    shapes = VaceWanModel(**sizes, **BUILD).state_dict()
    return {key: seeded(key, tuple(w.shape)) for key, w in shapes.items() if key.startswith("vace")}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    other_pack(PACKS[0])
    folder = tmp_path_factory.mktemp("models")
    unets, encoders, loras = (folder / n for n in ("diffusion_models", "text_encoders", "loras"))
    for each in (unets, encoders, loras):
        each.mkdir()
    wan = Model.of(weights_of("wan"), "wan").quantized(Type.Q8_0)
    wan.write(unets / "wan.gguf")
    save_file(wan.dense(), unets / "wan.safetensors")
    # Published modules have this prefix, and the models that they go with do not.
    prefix = "model.diffusion_model."
    vace = Model.of({prefix + key: w for key, w in vace_module().items()}, "wan")
    vace.quantized(Type.Q8_0).write(unets / "vace.gguf")
    module = {key.removeprefix(prefix): weight for key, weight in vace.dense().items()}
    save_file(wan.dense() | module, unets / "wan-vace.safetensors")

    model = random_t5_base()
    for name in [name for name in model.tensors if "attn_q" in name]:
        model.tensors[name] /= 8  # T5 leaves scaling its queries to the weights.
    t5 = densified(gguf_clip_loader(model.quantized(Type.Q8_0).write(encoders / "t5.gguf")))
    save_file({key: weight.clone() for key, weight in t5.items()}, encoders / "t5.safetensors")
    attention = {f"t5base.transformer.{key}": w for key, w in t5.items() if ".v." in key}
    for seed, name in enumerate(LORAS):
        both = lora_for(weights_of("wan"), seed) | lora_for(attention, seed, "text_encoders.")
        save_file(both, loras / name)
    yield folder
    shutil.rmtree(folder)


@contextlib.contextmanager
def serving_with_packs(base, models, pack_folder):
    # With its widgets' source there, Lora-Manager may run npm.
    needless = shutil.ignore_patterns(".git", "vue-widgets", "tests", "__pycache__")
    for name in PACKS:
        shutil.copytree(other_pack(name), base / "custom_nodes" / name, ignore=needless)
    shutil.copytree(models, base / "models")
    (base / "custom_nodes/difference.py").write_text(DIFFERENCE)
    (base / "custom_nodes/helper.py").write_text(HELPER)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(base / "config"))
        with serving(base, ("--cpu", "--fp32-text-enc"), pack_folder) as server:
            assert "IMPORT FAILED" not in server.log()
            yield server
    shutil.rmtree(base)


@pytest.fixture(scope="module")
def renamed(models, tmp_path_factory):
    """Our folder has ComfyUI-GGUF's name."""
    with serving_with_packs(tmp_path_factory.mktemp("server"), models, "ComfyUI-GGUF") as server:
        yield server


@pytest.fixture(scope="module")
def as_cloned(models, tmp_path_factory):
    with serving_with_packs(tmp_path_factory.mktemp("server"), models, PACK_FOLDER) as server:
        yield server


@pytest.fixture(params=["as_cloned", "renamed"])
def server(request):
    return request.getfixturevalue(request.param)


def stock_loras(loras=LORAS):
    return [
        node("LoraLoader", lora_name=name, strength_model=strength, strength_clip=strength)
        for name, strength in loras.items()
    ]


def chain(name, unet_loader, clip_loader, lora_nodes):
    """The graph, and the links to the model and the encoder at its end."""
    graph = {f"{name} unet": unet_loader, f"{name} clip": clip_loader}
    model, clip = [f"{name} unet", 0], [f"{name} clip", 0]
    for number, lora in enumerate(lora_nodes):
        key = f"{name} lora {number}"
        graph[key] = node(lora["class_type"], **lora["inputs"], model=model, clip=clip)
        model, clip = [key, 0], [key, 1]
    graph[f"{name} text"] = node("CLIPTextEncode", text="a red fox", clip=clip)
    sampling = dict(seed=1, steps=2, cfg=1.0, sampler_name="euler", scheduler="simple", denoise=1.0)
    links = dict(positive=["prompt", 0], negative=["prompt", 0], latent_image=["empty", 0])
    graph[f"{name} sampler"] = node("KSampler", model=model, **links, **sampling)
    graph[name] = node("SaveLatent", samples=[f"{name} sampler", 0], filename_prefix=name)
    return graph


def dense_unet(name="wan.safetensors"):
    return node("UNETLoader", unet_name=name, weight_dtype="default")


OUR_UNET = node("UnetLoaderGGUF", unet_name="wan.gguf")
OUR_CLIP = node("CLIPLoaderGGUF", clip_name="t5.gguf", type="stable_audio")
DENSE_CLIP = node("CLIPLoader", clip_name="t5.safetensors", type="stable_audio")


def errors(server, unet=OUR_UNET, clip=OUR_CLIP, lora_nodes=None, loras=LORAS, twin=None):
    """Of the sampled latent and of the conditioning."""
    graph = {
        "prompt": node("Prompt"),
        "empty": node("EmptyHunyuanLatentVideo", width=64, height=64, length=1, batch_size=1),
        "text": node("Difference", a=["found text", 0], b=["twin text", 0]),
    }
    graph |= chain("found", unet, clip, stock_loras(loras) if lora_nodes is None else lora_nodes)
    graph |= chain("twin", twin or dense_unet(), DENSE_CLIP, stock_loras(loras))
    outputs = server.run(graph)
    files = (
        server.base / "output" / outputs[n]["latents"][0]["filename"] for n in ("found", "twin")
    )
    return error(*(load_file(f)["latent_tensor"] for f in files)), outputs["text"]["error"][0]


def kjnodes_loader(extra):
    options = dict(dequant_dtype="default", patch_dtype="default", patch_on_device=False)
    options |= dict(enable_fp16_accumulation=False, attention_override="none")
    return node("GGUFLoaderKJ", model_name="wan.gguf", extra_model_name=extra, **options)


def test_the_comparison_notices_a_dropped_lora_or_module(as_cloned):
    assert min(errors(as_cloned, lora_nodes=stock_loras()[:1])) > 1e-3
    assert errors(as_cloned, twin=dense_unet("wan-vace.safetensors"))[0] > 1e-3


def test_kjnodes_loader(server):
    assert max(errors(server, kjnodes_loader("none"))) < 1e-5
    twin = dense_unet("wan-vace.safetensors")
    assert max(errors(server, kjnodes_loader("vace.gguf"), twin=twin)) < 1e-5


def test_lora_managers_loaders(server):
    name = "Unet Loader (LoraManager)"
    server.until(lambda: "wan.gguf" in str(server.call("/object_info")[name]))
    unet = node(name, unet_name="wan.gguf", weight_dtype="default", base_model="Any")
    rows = [
        {"name": name.removesuffix(".safetensors"), "strength": strength, "active": True}
        for name, strength in LORAS.items()
    ]
    loras = node("Lora Loader (LoraManager)", text="", loras={"__value__": rows})
    assert max(errors(server, unet, lora_nodes=[loras])) < 1e-5


def test_rgthrees_power_lora_loader(as_cloned):
    rows = {
        f"lora_{number}": {"on": True, "lora": name, "strength": strength}
        for number, (name, strength) in enumerate(LORAS.items(), 1)
    }
    assert max(errors(as_cloned, lora_nodes=[node("Power Lora Loader (rgthree)", **rows)])) < 1e-5


def test_multigpu_has_gguf_nodes_once_our_folder_is_renamed_as_the_log_says(as_cloned, renamed):
    advice = f"{PACK_FOLDER} to ComfyUI-GGUF and restart"
    assert advice in as_cloned.log() and "lazygguf: ComfyUI-MultiGPU" not in renamed.log()
    assert "UnetLoaderGGUFMultiGPU" not in as_cloned.call("/object_info")
    assert "UnetLoaderGGUFMultiGPU" in renamed.call("/object_info")


@pytest.mark.parametrize("kind", ["", "DisTorch", "DisTorch2"], ids=lambda kind: kind or "plain")
def test_multigpus_loaders(kind, renamed):
    options = {"expert_mode_allocations": "cpu,0.5", "virtual_vram_gb": 0.1} if kind else {}
    device = "compute_device" if kind == "DisTorch2" else "device"
    unet = node(f"UnetLoaderGGUF{kind}MultiGPU", **OUR_UNET["inputs"], **options, **{device: "cpu"})
    clip = node(f"CLIPLoaderGGUF{kind}MultiGPU", **OUR_CLIP["inputs"], **options, device="cpu")
    loads_before = renamed.log().count(DISTORCH_RAN)
    for loras in (LORAS, {"a.safetensors": 0.3}, {}):
        assert max(errors(renamed, unet, clip, loras=loras)) < 1e-5
    assert renamed.log().count(DISTORCH_RAN) - loads_before == (6 if kind else 0)


@pytest.mark.parametrize("kind", ["", "MultiGPU", "DisTorch2MultiGPU"], ids=lambda k: k or "ours")
def test_the_disk_cache_works_beside_them(kind, renamed):
    options = {"expert_mode_allocations": "cpu,0.5", "virtual_vram_gb": 0.1} if "2" in kind else {}
    rows = {"lora_1": {"on": True, "lora": "a.safetensors", "strength": 0.8}}
    graph = {
        "loader": node(f"CLIPLoaderGGUF{kind}", **OUR_CLIP["inputs"], **options, device="cpu"),
        "unet": OUR_UNET,
        "lora": node("Power Lora Loader (rgthree)", **rows, model=["unet", 0], clip=["loader", 0]),
        "plain": node("CLIPTextEncode", text=f"a fox {kind}", clip=["lora", 1]),
        "text": node("CLIPTextEncode", text=f"a fox {kind}", clip=["cache", 0]),
        "result": node("Difference", a=["text", 0], b=["plain", 0]),
    }
    hits_before = renamed.log().count("came from the cache")
    for size in (1, 2):  # With another input, the nodes run again.
        graph["cache"] = node("CLIPCacheGGUF", clip=["lora", 1], max_size_gb=size)
        assert renamed.run(graph)["result"]["error"] == [0]
    assert "not cached" not in renamed.log()
    assert renamed.log().count("came from the cache") == hits_before + 1
