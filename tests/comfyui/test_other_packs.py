"""Living beside other node packs."""

import sys

import comfy.sd
import folder_paths
import torch

import lazygguf
from lazygguf import nodes
from lazygguf.comfyui import other_packs
from lazygguf.comfyui.lora import patches_of
from lazygguf.dequant import is_quantized
from support.diffusion import lora_for, run, stock_model, weights_of
from support.files import Model, error
from support.shrunk import CASES, conditioning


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
    assert is_quantized(layer.weight) and patches_of(layer.weight).on_device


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
    other_packs.announce(lazygguf, list(lazygguf.NODE_CLASS_MAPPINGS))
    (warning,) = caplog.messages
    assert (
        f"{tmp_path / 'ComfyUI-GGUF'} registers the same node ids" in warning
        and "Remove" in warning
    )
