"""The node ids, inputs and methods that saved workflows and other packs rely on.

A later release may only add optional inputs at the end. These tests use public names alone.
"""

import inspect
import sys

import comfy.model_patcher
import folder_paths
import pytest
import torch

import lazygguf
from lazygguf import nodes
from support.files import Model

CLIP_OPTIONS = ["device", "mmproj"]
INPUTS = {
    "UnetLoaderGGUF": (["unet_name"], []),
    "UnetLoaderGGUFAdvanced": (
        ["unet_name", "dequant_dtype", "patch_dtype", "patch_on_device"],
        [],
    ),
    "CLIPLoaderGGUF": (["clip_name", "type"], CLIP_OPTIONS),
    "DualCLIPLoaderGGUF": (["clip_name1", "clip_name2", "type"], CLIP_OPTIONS),
    "TripleCLIPLoaderGGUF": (["clip_name1", "clip_name2", "clip_name3"], CLIP_OPTIONS),
    "QuadrupleCLIPLoaderGGUF": (
        ["clip_name1", "clip_name2", "clip_name3", "clip_name4"],
        CLIP_OPTIONS,
    ),
    "InspectGGUF": (["gguf_name"], []),
    "TokenizeGGUF": (["gguf_name", "text"], ["add_special"]),
}


# Each node's method, that method's arguments beyond the required inputs, and its outputs.
CALLS = {
    "UnetLoaderGGUF": ("load_unet", ["dequant_dtype", "patch_dtype", "patch_on_device"], ["MODEL"]),
    "UnetLoaderGGUFAdvanced": ("load_unet", [], ["MODEL"]),
    "CLIPLoaderGGUF": ("load_clip", CLIP_OPTIONS, ["CLIP"]),
    "DualCLIPLoaderGGUF": ("load_clip", CLIP_OPTIONS, ["CLIP"]),
    "TripleCLIPLoaderGGUF": ("load_clip", ["type", *CLIP_OPTIONS], ["CLIP"]),
    "QuadrupleCLIPLoaderGGUF": ("load_clip", ["type", *CLIP_OPTIONS], ["CLIP"]),
    "InspectGGUF": ("inspect", [], ["STRING"]),
    "TokenizeGGUF": ("tokenize", ["add_special"], ["STRING", "INT"]),
}


def begins_with(found, released):
    return list(found)[: len(released)] == released


@pytest.mark.parametrize("name", INPUTS)
def test_inputs_arguments_and_outputs_keep_their_order(name):
    node = lazygguf.NODE_CLASS_MAPPINGS[name]
    (required, optional), (method, further, outputs) = INPUTS[name], CALLS[name]
    assert getattr(nodes, name) is node and method == node.FUNCTION
    assert list(node.INPUT_TYPES()["required"]) == required
    assert begins_with(node.INPUT_TYPES().get("optional", {}), optional)
    assert begins_with(inspect.signature(getattr(node(), method)).parameters, required + further)
    assert begins_with(node.RETURN_TYPES, outputs)
    assert ("model/loaders" if "Loader" in name else "utilities") == node.CATEGORY


def test_the_choices_in_the_menus(encoders):
    advanced = nodes.UnetLoaderGGUFAdvanced.INPUT_TYPES()["required"]
    for name in ("dequant_dtype", "patch_dtype"):
        assert begins_with(
            advanced[name][0], ["default", "target", "float32", "float16", "bfloat16"]
        )
    optional = nodes.CLIPLoaderGGUF.INPUT_TYPES()["optional"]
    assert begins_with(optional["device"][0], ["default", "cpu"])
    assert begins_with(optional["mmproj"][0], ["auto", "none"])


def test_the_reading_nodes_return_tuples(encoders):
    Model.fixture("gemma2").write(encoders / "m.gguf")
    report, tokens = (
        nodes.InspectGGUF().inspect("m.gguf"),
        nodes.TokenizeGGUF().tokenize("m.gguf", "a"),
    )
    assert isinstance(report, tuple) and len(report) == 1 and "Gemma 2" in report[0]
    assert tokens == ("2 tokens\n      2  '<bos>'\n    354  'a'", 2)


def test_the_folder_keys():
    assert {"unet_gguf", "clip_gguf"} <= folder_paths.folder_names_and_paths.keys()


def test_the_names_that_other_packs_call(tmp_path):
    pack = next(module for name, module in sys.modules.items() if name.endswith("ComfyUI-GGUF"))
    path = Model.of({"a.bias": torch.ones(2)}, "wan").write(tmp_path / "m.gguf")
    weights, extra = pack.loader.gguf_sd_loader(path)
    assert weights["a.bias"].tolist() == [1, 1] and extra == lazygguf.loader.gguf_sd_loader(path)[1]
    assert issubclass(pack.ops.GGMLOps().Linear, torch.nn.Linear)
    cpu = torch.device("cpu")
    model = comfy.model_patcher.ModelPatcher(torch.nn.Linear(1, 1), cpu, cpu)
    assert pack.nodes.GGUFModelPatcher.clone(model).model is model.model
    loader = pack.nodes.CLIPLoaderGGUF()
    assert list(inspect.signature(loader.load_data).parameters) == ["ckpt_paths"]
    arguments = list(inspect.signature(loader.load_patcher).parameters)
    assert arguments == ["clip_paths", "clip_type", "clip_data"]
