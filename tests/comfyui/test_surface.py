"""What saved workflows and other packs rely on in us, and what we rely on in ComfyUI."""

import functools
import importlib
import inspect
import sys

import comfy.sd
import folder_paths
import nodes as host_nodes
import pytest
import torch

import lazygguf
from lazygguf import nodes
from lazygguf.dequant import is_quantized
from lazygguf.host import neighbours
from support.diffusion import lora_for, run, stock_model, weights_of
from support.files import Model, error
from support.originals import FIXTURES
from support.pack import ROOT
from support.shrunk import CASES, conditioning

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


@pytest.mark.parametrize("name", lazygguf.NODE_CLASS_MAPPINGS)
def test_inputs_keep_their_order_and_explain_themselves(name):
    node = lazygguf.NODE_CLASS_MAPPINGS[name]
    required, optional = (node.INPUT_TYPES().get(kind, {}) for kind in ("required", "optional"))
    assert (list(required), list(optional)) == INPUTS[name]
    assert list(inspect.signature(getattr(node(), node.FUNCTION)).parameters)[
        : len(required)
    ] == list(required)
    assert all(spec[1]["tooltip"] for spec in (required | optional).values())
    assert (
        node.DESCRIPTION
        and node.SEARCH_ALIASES
        and len(node.OUTPUT_TOOLTIPS) == len(node.RETURN_TYPES)
    )
    page = (ROOT / f"web/docs/{name}.md").read_text("utf-8")
    assert [key for key in required | optional if f"`{key}`" not in page] == []


@pytest.mark.parametrize("name", ["CLIPLoader", "DualCLIPLoader"])
def test_the_type_lists_are_the_hosts(name):
    ours, theirs = getattr(nodes, f"{name}GGUF"), getattr(host_nodes, name)
    assert ours.INPUT_TYPES()["required"]["type"][0] == theirs.INPUT_TYPES()["required"]["type"][0]


def test_extra_model_paths(encoders, unets, tmp_path):
    from utils.extra_config import load_extra_path_config

    for folder in ("a", "b", "c"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{folder}.gguf").touch()
        (tmp_path / folder / "notes.txt").touch()
    (tmp_path / "paths.yaml").write_text(
        f"mine:\n  base_path: {tmp_path}\n  text_encoders: a\n  clip_gguf: b\n  unet: c\n"
    )
    load_extra_path_config(tmp_path / "paths.yaml")
    assert nodes.CLIPLoaderGGUF.INPUT_TYPES()["required"]["clip_name"][0] == ["a.gguf", "b.gguf"]
    assert nodes.UnetLoaderGGUF.INPUT_TYPES()["required"]["unet_name"][0] == ["c.gguf"]
    assert folder_paths.get_filename_list("unet_gguf") == ["c.gguf"]
    assert ".gguf" not in folder_paths.supported_pt_extensions


def test_the_reading_nodes_give_the_commands_text(encoders, command):
    path = encoders / "m.gguf"
    path.write_bytes((FIXTURES / "gemma2.gguf").read_bytes())
    assert nodes.InspectGGUF().inspect("m.gguf")[0] + "\n" == command("inspect", path)[1]
    text, count = nodes.TokenizeGGUF().tokenize("m.gguf", "a cat")
    assert (text + "\n", count) == (command("tokenize", path, "a cat")[1], 3)


def test_a_new_projector_makes_the_encoder_load_again_and_other_files_do_not(encoders):
    (encoders / "m.gguf").write_bytes((FIXTURES / "gemma3.gguf").read_bytes())
    stamp = functools.partial(nodes.CLIPLoaderGGUF.IS_CHANGED, clip_name="m.gguf", type="ltxv")
    before = stamp()
    (encoders / "other.gguf").write_bytes((FIXTURES / "t5.gguf").read_bytes())
    assert stamp() == before
    (encoders / "eyes.gguf").write_bytes((FIXTURES / "mmproj/gemma3.gguf").read_bytes())
    assert stamp() != before == stamp(mmproj="none")


def test_a_cancel_stops_a_load(encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        nodes.CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")
    assert (
        conditioning(nodes.CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")[0])
        .isfinite()
        .all()
    )


def test_as_kjnodes_and_lora_manager_call_us(tmp_path):
    (pack,) = [module for name, module in sys.modules.items() if name.endswith("ComfyUI-GGUF")]
    model = Model.of(weights_of("flux"), "flux").quantized()
    ops = pack.ops.GGMLOps()
    ops.Linear.dequant_dtype, ops.Linear.patch_dtype = "target", torch.float32
    assert pack.ops.GGMLOps().Linear.patch_dtype is None
    weights, extra = pack.loader.gguf_sd_loader(model.write(tmp_path / "m.gguf"))
    plain = comfy.sd.load_diffusion_model_state_dict(
        weights, {"custom_operations": ops}, metadata=extra["metadata"]
    )
    patcher = pack.nodes.GGUFModelPatcher.clone(plain)
    patcher.patch_on_device = True
    ours, stock = (
        comfy.sd.load_lora_for_models(m, None, lora_for(weights_of("flux"), 1), 1, 0)[0]
        for m in (patcher, stock_model(model.dense()))
    )
    assert error(run(ours, "flux"), run(stock, "flux")) < 1e-5
    layer = ours.model.diffusion_model.img_in
    assert is_quantized(layer.weight) and layer.weight._params.recipe.on_device


def test_as_multigpu_calls_us(encoders, monkeypatch):
    paths, node = [str(CASES["gemma2"].install(encoders, monkeypatch))], nodes.CLIPLoaderGGUF()
    clip = node.load_patcher(paths, comfy.sd.CLIPType.LUMINA2, node.load_data(paths))
    clip.patcher.load(force_patch_weights=True)
    assert torch.equal(conditioning(clip), conditioning(node.load_clip("model.gguf", "lumina2")[0]))


def test_another_pack_with_our_ids_is_named(tmp_path, monkeypatch, caplog):
    sources = {
        "ComfyUI-GGUF": 'NODE_CLASS_MAPPINGS = {\n    "UnetLoaderGGUF": UnetLoaderGGUF,\n}',
        "ComfyUI-GGUF.disabled": 'NODE_CLASS_MAPPINGS = {"UnetLoaderGGUF": UnetLoaderGGUF}',
        "a-caller": 'a = MAPPINGS["UnetLoaderGGUF"]; TITLES = {"UnetLoaderGGUF": "Loader"}',
    }
    for folder, source in sources.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "nodes.py").write_text(source)
    (tmp_path / "single.py").touch()
    monkeypatch.setitem(
        folder_paths.folder_names_and_paths, "custom_nodes", ([str(tmp_path)], set())
    )
    neighbours.announce(lazygguf, list(lazygguf.NODE_CLASS_MAPPINGS))
    (warning,) = caplog.messages
    assert (
        f"{tmp_path / 'ComfyUI-GGUF'} registers the same node ids" in warning
        and "Remove" in warning
    )


# Each name, and the words that its source must still have.
RELIED_ON = {
    "comfy.ops:cast_bias_weight": [
        "offloadable",
        "bias_dtype",
        "weight_function",
        "weight.dtype != dtype",
    ],
    "comfy.ops:uncast_bias_weight": [],
    "comfy.ops:run_every_op": [],
    "comfy.ops:QuantizedTensor": [
        "_qdata",
        "_layout_cls",
        "_params",
        "_copy_with",
        "non_tensor_fields",
    ],
    "comfy.ops:CastWeightBiasOp": ["weight_function", "bias_function", "comfy_cast_weights"],
    "comfy.ops:disable_weight_init.Linear.forward": ["forward_comfy_cast_weights"],
    "comfy.ops:disable_weight_init.Embedding.forward": ["forward_comfy_cast_weights"],
    "comfy.ops:mixed_precision_ops": ["full_precision_mm"],
    "comfy.float:stochastic_rounding": ["seed"],
    "comfy.lora:calculate_weight": [
        "intermediate_dtype",
        "strength_model = p[2]",
        "offset = p[3]",
        "function = p[4]",
    ],
    "comfy.weight_adapter:LoRAAdapter.load": [
        "(lora[A_name], lora[B_name], alpha, mid, dora_scale, reshape)"
    ],
    "comfy.model_patcher:LowVramPatch": [],
    "comfy.model_patcher:get_key_weight": ['"set_{}"', '"convert_{}"'],
    "comfy.model_patcher:ModelPatcher.load": ["CallbacksMP.ON_LOAD"],
    "comfy.model_patcher:ModelPatcher.model_size": ["self.size"],
    "comfy.model_patcher:ModelPatcher.unpatch_model": [
        "self.backup",
        "bk.weight",
        "bk.inplace_update",
    ],
    "comfy.model_patcher:ModelPatcher.pin_weight_to_device": ["self.pinned.add(key)"],
    "comfy.model_management:pin_memory": ["TOTAL_PINNED_MEMORY", "MAX_PINNED_MEMORY"],
    "comfy.model_management:unpin_memory": ["data_ptr()", "nbytes"],
    "comfy.model_management:module_size": ["nbytes"],
    "comfy.model_detection:convert_diffusers_mmdit": [],
    "comfy.model_detection:unet_prefix_from_state_dict": [],
    "comfy.model_detection:detect_unet_config": ["metadata"],
    "comfy.sd:detect_te_model": ["TEModel"],
    "comfy.sd:CLIP.__init__": ['"initial_device"', '"load_device"', '"offload_device"', '"dtype"'],
    "comfy.sd1_clip:SDClipModel.process_tokens": ["preprocess_embed"],
    "comfy.text_encoders.hunyuan_video:LLAMAModel": ['"vocab_size"'],
    "comfy.utils:convert_old_quants": ["comfy_quant"],
    "comfy_kitchen.tensor.base:BaseLayoutParams": ["_tensor_fields"],
}
SINCE_DYNAMIC_VRAM = {
    "comfy.model_patcher:ModelPatcherDynamic.load": [
        "_lowvram_function",
        "ON_LOAD",
        "restore_loaded_backups",
    ],
    "comfy.model_patcher:ModelPatcher.clone": ["cached_patcher_init", "disable_dynamic"],
    "comfy.utils:load_torch_file": ["aimdo_enabled"],
    "comfy.memory_management:read_tensor_file_slice_into": ["_comfy_tensor_file_slice"],
    "comfy.memory_management:TensorFileSlice": ["file_ref", "offset", "size"],
    "comfy.model_management:archive_model_dtypes": ["_comfy_model_dtype"],
    "comfy.text_encoders.llama:BaseGenerate": ['"lm_head"', "should_use_bf16"],
}
if hasattr(importlib.import_module("comfy.model_patcher"), "ModelPatcherDynamic"):
    RELIED_ON |= SINCE_DYNAMIC_VRAM


@pytest.mark.parametrize("name", RELIED_ON)
def test_the_host_still_has(name):
    module, path = name.split(":")
    found = functools.reduce(
        lambda owner, part: getattr(owner, part, None),
        path.split("."),
        importlib.import_module(module),
    )
    assert found is not None, f"ComfyUI no longer has {name}"
    gone = [words for words in RELIED_ON[name] if words not in inspect.getsource(found)]
    assert not gone, f"ComfyUI's {name} no longer mentions {gone}, which host/ relies on"
