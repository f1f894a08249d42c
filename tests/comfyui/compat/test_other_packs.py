"""Living beside other node packs."""

import copy
import sys

import comfy.sd
import folder_paths
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import lazygguf
from lazygguf import dequant, loader, nodes
from lazygguf.comfyui.compat import other_packs
from lazygguf.dequant import is_quantized
from support.diffusion import run, stock_model, weights_of, with_lora
from support.files import Model, error
from support.pack import ROOT
from support.shrunk import CASES, conditioning
from support.twins import as_other_packs_load

PREFIX = "model.diffusion_model."


@pytest.fixture
def pack():
    """As KJNodes finds it."""
    return next(module for name, module in sys.modules.items() if name.endswith("ComfyUI-GGUF"))


@pytest.mark.parametrize("qtype", [Type.Q8_0, Type.BF16], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize("dequant_dtype", ["target", torch.float8_e4m3fn], ids=str)
def test_as_kjnodes_and_lora_manager_call_us(qtype, dequant_dtype, pack, tmp_path):
    model = Model.of(weights_of("flux"), "flux").quantized(qtype)
    ops = pack.ops.GGMLOps()
    ops.Linear.dequant_dtype, ops.Linear.patch_dtype = dequant_dtype, torch.float32
    assert pack.ops.GGMLOps().Linear.patch_dtype is None
    patcher = as_other_packs_load(model.write(tmp_path / "m.gguf"), ops)
    ours, stock = (with_lora(m, "flux") for m in (patcher, stock_model(model.dense())))
    assert error(run(ours, "flux"), run(stock, "flux")) < 1e-5
    assert is_quantized(ours.model.diffusion_model.img_in.weight)


def test_only_under_the_other_name_is_the_prefix_stripped(pack, tmp_path):
    weights = {f"{PREFIX}a.bias": torch.ones(2), "vae.b.bias": torch.ones(3)}
    path = Model.of(weights, "wan").write(tmp_path / "prefixed.gguf")
    bare = Model.of({"a.bias": torch.ones(2)}, "wan").write(tmp_path / "bare.gguf")
    assert list(loader.gguf_sd_loader(path)[0]) == list(weights)
    assert list(loader.gguf_sd_loader(path, handle_prefix=PREFIX)[0]) == ["a.bias"]
    for theirs in (pack.loader.gguf_sd_loader, pack.nodes.gguf_sd_loader):
        assert list(theirs(path)[0]) == list(theirs(bare)[0]) == ["a.bias"]
        assert list(theirs(path, handle_prefix=None)[0]) == list(weights)
        assert list(theirs(path, "vae.", is_text_model=False)[0]) == ["b.bias"]


def test_the_names_that_public_code_uses(pack):
    assert pack.nodes.GGMLOps is pack.ops.GGMLOps
    assert pack.nodes.gguf_clip_loader is pack.loader.gguf_clip_loader is loader.gguf_clip_loader
    assert {"flux", "wan", "qwen_image"} < pack.loader.IMG_ARCH_LIST
    assert pack.dequant.dequantize_tensor is dequant.dequantize_tensor


@pytest.fixture
def custom_nodes(tmp_path, monkeypatch):
    folders = folder_paths.folder_names_and_paths
    monkeypatch.setitem(folders, "custom_nodes", ([str(tmp_path)], set()))
    yield tmp_path
    sys.modules.pop(str(tmp_path / "ComfyUI-GGUF").replace(".", "_x_"), None)


@pytest.mark.parametrize(
    ("folders", "warns"),
    [
        (["ComfyUI-MultiGPU"], True),
        (["comfyui-multigpu", "ComfyUI-GGUF.disabled"], True),
        (["ComfyUI-MultiGPU", "comfyui_gguf"], False),
        (["ComfyUI-MultiGPU.disabled"], False),
    ],
)
def test_multigpu_users_are_told_to_rename_our_folder(folders, warns, custom_nodes, caplog):
    for folder in folders:
        (custom_nodes / folder).mkdir()
    other_packs.announce(lazygguf, list(lazygguf.NODE_CLASS_MAPPINGS))
    assert len(caplog.messages) == warns
    assert (f"rename {ROOT} to ComfyUI-GGUF" in caplog.text) == warns


def test_as_multigpu_calls_us(encoders, monkeypatch):
    paths, node = [str(CASES["gemma2"].install(encoders, monkeypatch))], nodes.CLIPLoaderGGUF()
    clip = node.load_patcher(paths, comfy.sd.CLIPType.LUMINA2, node.load_data(paths))
    clip.patcher.load(force_patch_weights=True)
    assert torch.equal(conditioning(clip), conditioning(node.load_clip("model.gguf", "lumina2")[0]))


def test_a_pack_may_copy_an_encoder_or_take_its_patcher_away(encoders, monkeypatch):
    CASES["gemma2"].install(encoders, monkeypatch)
    (clip,) = nodes.CLIPLoaderGGUF().load_clip("model.gguf", "lumina2")
    copied, emptied = copy.copy(clip), clip.clone()
    emptied.patcher = None
    assert type(emptied).__name__ == "CLIP" and emptied.cond_stage_model is clip.patcher.model
    assert torch.equal(conditioning(copied), conditioning(clip))


def test_another_pack_with_our_ids_is_named(custom_nodes, caplog):
    sources = {
        "ComfyUI-GGUF": 'NODE_CLASS_MAPPINGS = {\n    "UnetLoaderGGUF": UnetLoaderGGUF,\n}',
        "ComfyUI-GGUF.disabled": 'NODE_CLASS_MAPPINGS = {"UnetLoaderGGUF": UnetLoaderGGUF}',
        "a-caller": 'a = MAPPINGS["UnetLoaderGGUF"]; TITLES = {"UnetLoaderGGUF": "Loader"}',
    }
    for folder, source in sources.items():
        (custom_nodes / folder).mkdir()
        (custom_nodes / folder / "nodes.py").write_text(source)
    (custom_nodes / "single.py").touch()
    other_packs.announce(lazygguf, list(lazygguf.NODE_CLASS_MAPPINGS))
    (warning,) = caplog.messages
    assert (
        f"{custom_nodes / 'ComfyUI-GGUF'} registers the same node ids" in warning
        and "Remove" in warning
    )
