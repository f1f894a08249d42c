"""The node ids, inputs and methods that saved workflows and other packs rely on.

A later release may only add optional inputs at the end. These tests use public names alone.
"""

import inspect
import json
import sys

import comfy.model_patcher
import folder_paths
import nodes as stock_nodes
import pytest
import torch
from safetensors import safe_open

import lazygguf
from lazygguf import nodes
from support import marks
from support.files import Model
from support.pack import ROOT
from support.shrunk import CASES, conditioning

pytestmark = marks.oldest

# An input is its type and its default. A menu's type is its first choices, and that of a menu
# which depends on the folders or on ComfyUI is empty.
MENU, TEXT = ([], None), ("STRING", None)
DTYPE = (["default", "target", "float32", "float16", "bfloat16"], "default")
CLIP_OPTIONS = {"device": (["default", "cpu"], None), "mmproj": (["auto", "none"], None)}
SAVED_TYPES = [
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_1", "Q5_K_M", "Q5_K_S", "Q5_0", "Q4_1", "Q4_K_M"),
    *("Q4_K_S", "Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "Q2_K_S"),
]

# Each node's required and optional inputs.
INPUTS = {
    "UnetLoaderGGUF": ({"unet_name": MENU}, {}),
    "UnetLoaderGGUFAdvanced": (
        {
            "unet_name": MENU,
            "dequant_dtype": DTYPE,
            "patch_dtype": DTYPE,
            "patch_on_device": ("BOOLEAN", False),
        },
        {},
    ),
    "CLIPLoaderGGUF": ({"clip_name": MENU, "type": MENU}, CLIP_OPTIONS),
    "DualCLIPLoaderGGUF": ({"clip_name1": MENU, "clip_name2": MENU, "type": MENU}, CLIP_OPTIONS),
    "TripleCLIPLoaderGGUF": (
        {"clip_name1": MENU, "clip_name2": MENU, "clip_name3": MENU},
        CLIP_OPTIONS,
    ),
    "QuadrupleCLIPLoaderGGUF": (
        {"clip_name1": MENU, "clip_name2": MENU, "clip_name3": MENU, "clip_name4": MENU},
        CLIP_OPTIONS,
    ),
    "InspectGGUF": ({"gguf_name": MENU}, {}),
    "TokenizeGGUF": (
        {"gguf_name": MENU, "text": TEXT},
        {"add_special": ("BOOLEAN", True), "clip": ("CLIP", None)},
    ),
    "SaveAsGGUF": (
        {"type": ([], "Q4_K_M"), "filename_prefix": ("STRING", "gguf/ComfyUI")},
        {
            "model": ("MODEL", None),
            "clip": ("CLIP", None),
            "calibrate": ("BOOLEAN", False),
            "prompts": TEXT,
        },
    ),
    "CLIPCacheGGUF": ({"clip": ("CLIP", None), "max_size_gb": ("FLOAT", 10)}, {}),
}

# Each node's title, category and outputs.
LOADERS = "model/loaders"
LOOKS = {
    "UnetLoaderGGUF": ("Unet Loader (GGUF)", LOADERS, ["MODEL"]),
    "UnetLoaderGGUFAdvanced": ("Unet Loader (GGUF/Advanced)", LOADERS, ["MODEL"]),
    "CLIPLoaderGGUF": ("CLIPLoader (GGUF)", LOADERS, ["CLIP"]),
    "DualCLIPLoaderGGUF": ("DualCLIPLoader (GGUF)", LOADERS, ["CLIP"]),
    "TripleCLIPLoaderGGUF": ("TripleCLIPLoader (GGUF)", LOADERS, ["CLIP"]),
    "QuadrupleCLIPLoaderGGUF": ("QuadrupleCLIPLoader (GGUF)", LOADERS, ["CLIP"]),
    "InspectGGUF": ("Inspect GGUF", "utilities", ["STRING"]),
    "TokenizeGGUF": ("Tokenize (GGUF)", "utilities", ["STRING", "INT"]),
    "SaveAsGGUF": ("Save as GGUF", "model/merging", ["STRING"]),
    "CLIPCacheGGUF": ("CLIP Disk Cache (GGUF)", "model/conditioning", ["CLIP"]),
}

# Each node's method. An API workflow that leaves out an optional input gets the default here.
UNET_CALL = "load_unet(unet_name, dequant_dtype=None, patch_dtype=None, patch_on_device=None"
CLIP_END = "device='default', mmproj='auto'"
CALLS = {
    "UnetLoaderGGUF": UNET_CALL,
    "UnetLoaderGGUFAdvanced": UNET_CALL,
    "CLIPLoaderGGUF": f"load_clip(clip_name, type='stable_diffusion', {CLIP_END}",
    "DualCLIPLoaderGGUF": f"load_clip(clip_name1, clip_name2, type, {CLIP_END}",
    "TripleCLIPLoaderGGUF": f"load_clip(clip_name1, clip_name2, clip_name3, type='sd3', {CLIP_END}",
    "QuadrupleCLIPLoaderGGUF": (
        "load_clip(clip_name1, clip_name2, clip_name3, clip_name4, "
        f"type='stable_diffusion', {CLIP_END}"
    ),
    "InspectGGUF": "inspect(gguf_name",
    "TokenizeGGUF": "tokenize(gguf_name, text, add_special=True, clip=None",
    "SaveAsGGUF": "save(type, filename_prefix, model=None, clip=None, calibrate=False, prompts=''",
    "CLIPCacheGGUF": "cache(clip, max_size_gb=10.0",
}


def begins_with(found, released):
    return list(found)[: len(released)] == list(released)


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]


@pytest.mark.parametrize("name", INPUTS)
def test_inputs_keep_their_order_type_and_default(name):
    offered, (required, optional) = lazygguf.NODE_CLASS_MAPPINGS[name].INPUT_TYPES(), INPUTS[name]
    assert list(offered["required"]) == list(required)
    assert begins_with(offered.get("optional", {}), optional)
    for key, (released, default) in (required | optional).items():
        kind, options = (offered["required"] | offered.get("optional", {}))[key]
        assert type(kind) is type(released) and options.get("default") == default, key
        assert begins_with(kind, released) if isinstance(kind, list) else kind == released, key


@pytest.mark.parametrize("name", INPUTS)
def test_titles_methods_outputs_and_help_pages(name):
    node, (title, category, outputs) = lazygguf.NODE_CLASS_MAPPINGS[name], LOOKS[name]
    assert getattr(nodes, name) is node and begins_with(node.RETURN_TYPES, outputs)
    assert (lazygguf.NODE_DISPLAY_NAME_MAPPINGS[name], node.CATEGORY) == (title, category)
    method, _, arguments = CALLS[name].partition("(")
    assert method == node.FUNCTION
    assert begins_with(arguments_of(getattr(node(), method)), arguments.split(", "))
    assert (ROOT / lazygguf.WEB_DIRECTORY / f"docs/{name}.md").is_file()


def test_the_types_in_the_menus():
    def types(node):
        return set(node.INPUT_TYPES()["required"]["type"][0])

    assert types(nodes.SaveAsGGUF) >= set(SAVED_TYPES)
    assert types(nodes.CLIPLoaderGGUF) == types(stock_nodes.CLIPLoader) > {"wan", "stable_audio"}
    assert types(nodes.DualCLIPLoaderGGUF) == types(stock_nodes.DualCLIPLoader) > {"flux"}
    assert nodes.TokenizeGGUF.RETURN_NAMES[1] == "count"


def test_the_api_workflows_of_the_release_are_valid(encoders, unets):
    """The file has the GGUF nodes of docs/api in 0.1.0."""
    stored = json.loads((ROOT / "tests/fixtures/released/api-nodes.json").read_bytes())
    stock_types = stock_nodes.CLIPLoader.INPUT_TYPES()["required"]["type"][0]
    for key, value in (item for entry in stored for item in entry["inputs"].items()):
        if key != "type":
            ((unets if key == "unet_name" else encoders) / value).touch()
    for entry in stored:
        offered = lazygguf.NODE_CLASS_MAPPINGS[entry["class_type"]].INPUT_TYPES()
        inputs = offered["required"] | offered.get("optional", {})
        assert offered["required"].keys() <= entry["inputs"].keys()
        for key, value in entry["inputs"].items():
            is_too_new = value == "flux2" and value not in stock_types
            assert is_too_new or value in inputs[key][0]


def test_the_reading_nodes_return_tuples(encoders):
    Model.fixture("gemma2").write(encoders / "m.gguf")
    report, tokens = (
        nodes.InspectGGUF().inspect("m.gguf"),
        nodes.TokenizeGGUF().tokenize("m.gguf", "a"),
    )
    assert isinstance(report, tuple) and len(report) == 1 and "Gemma 2" in report[0]
    assert tokens == ("2 tokens\n      2  '<bos>'\n    354  'a'", 2)


@pytest.mark.parametrize(
    ("key", "node"),
    [
        *((key, nodes.UnetLoaderGGUF) for key in ("unet_gguf", "diffusion_models", "unet")),
        *((key, nodes.CLIPLoaderGGUF) for key in ("clip_gguf", "text_encoders", "clip")),
    ],
)
def test_the_folder_keys(key, node, encoders, unets, tmp_path):
    """As `extra_model_paths.yaml` adds a folder."""
    (tmp_path / "extra.gguf").touch()
    folder_paths.add_model_folder_path(key, str(tmp_path))
    menu, _ = next(iter(node.INPUT_TYPES()["required"].values()))
    assert "extra.gguf" in menu


def test_the_folder_keys_exist_from_the_start():
    assert {"unet_gguf", "clip_gguf"} <= folder_paths.folder_names_and_paths.keys()


@pytest.mark.parametrize("is_moved", [False, True], ids=["usual place", "lazygguf_cache"])
def test_the_caches_folder_and_format(is_moved, encoders, monkeypatch, tmp_path):
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path / "user"))
    folder = tmp_path / ("moved" if is_moved else "user/__lazygguf_cache")
    if is_moved:
        known = folder_paths.folder_names_and_paths
        monkeypatch.setitem(known, "lazygguf_cache", ([str(folder)], set()))
    CASES["t5-base"].install(encoders, monkeypatch)
    (clip,) = nodes.CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")
    conditioning(nodes.CLIPCacheGGUF().cache(clip, max_size_gb=1)[0])
    (entry,) = folder.glob("*.safetensors")
    with safe_open(entry, "pt") as file:
        record = json.loads(file.metadata()["lazygguf.cache"])
    assert record["version"] == 1 and record["checksum"]
    assert record["result"]["dict"]["cond"] == {"tensor": "cond"}
    assert len(list((folder / "files").iterdir())) == 1


def test_the_names_that_other_packs_call(tmp_path):
    pack = next(module for name, module in sys.modules.items() if name.endswith("ComfyUI-GGUF"))
    path = Model.of({"a.bias": torch.ones(2)}, "wan").write(tmp_path / "m.gguf")
    weights, extra = pack.loader.gguf_sd_loader(path)
    assert weights["a.bias"].tolist() == [1, 1] and extra == lazygguf.loader.gguf_sd_loader(path)[1]
    for module in (pack.loader, pack.nodes):
        assert begins_with(
            arguments_of(module.gguf_sd_loader),
            ["path", "handle_prefix='model.diffusion_model.'", "is_text_model=False"],
        )
        assert module.gguf_clip_loader is lazygguf.loader.gguf_clip_loader
    assert set(pack.loader.IMG_ARCH_LIST) >= {
        *("sd1", "sdxl", "sd3", "flux", "aura", "hidream", "lumina2", "qwen_image"),
        *("cosmos", "ltxv", "hyvid", "wan"),
    }
    assert pack.nodes.GGMLOps is pack.ops.GGMLOps is lazygguf.ops.GGMLOps
    assert issubclass(pack.ops.GGMLOps().Linear, torch.nn.Linear)
    assert pack.ops.GGMLTensor is lazygguf.ops.GGMLTensor
    assert pack.dequant.dequantize_tensor is lazygguf.dequant.dequantize_tensor
    assert pack.dequant.is_quantized is lazygguf.dequant.is_quantized
    cpu = torch.device("cpu")
    model = comfy.model_patcher.ModelPatcher(torch.nn.Linear(1, 1), cpu, cpu)
    assert pack.nodes.GGUFModelPatcher.clone(model).model is model.model
    for name in ("CLIP", "DualCLIP", "TripleCLIP", "QuadrupleCLIP"):
        loader = getattr(pack.nodes, f"{name}LoaderGGUF")()
        assert arguments_of(loader.load_data) == ["ckpt_paths"]
        assert arguments_of(loader.load_patcher) == ["clip_paths", "clip_type", "clip_data"]
