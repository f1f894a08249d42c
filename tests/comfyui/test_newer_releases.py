"""The shortcuts that ComfyUI takes around a layer or a state dict, most of them from 0.42 on.

Each test calls ComfyUI's own function where the release has it.
"""

import os

import comfy.ops
import comfy.sd
import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.nn import functional

from lazygguf.dequant import GGMLLayout
from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUF
from lazygguf.ops import GGMLOps, GGMLTensor
from lazygguf.quant import dispatch
from lazygguf.quant.samples import random_rows
from support.diffusion import weights_of
from support.files import Model, error
from support.shrunk import CASES
from support.versions import COMFYUI_VERSION, comfyui_lacks


def test_linear_input_act_calls_the_layer_and_leaves_its_weight_packed(monkeypatch):
    if not hasattr(comfy.ops, "linear_input_act"):
        comfyui_lacks("linear_input_act")
    data, layer = random_rows(Type.Q4_K, 8, 256), GGMLOps.Linear(256, 8, bias=False)
    layer.load_state_dict({"weight": GGMLTensor.pack(torch.tensor(data), Type.Q4_K, (8, 256))})
    calls, x = [], torch.arange(512.0).sin().view(1, 512)
    layer.register_forward_hook(lambda *_: calls.append("forward"))
    monkeypatch.setattr(GGMLLayout, "dequantize", None)
    gate, up = x.chunk(2, dim=-1)
    expected = (functional.silu(gate) * up) @ torch.from_numpy(gguf.dequantize(data, Type.Q4_K)).T
    assert error(comfy.ops.linear_input_act(layer, x, "swiglu"), expected) < 1e-5
    assert calls == ["forward"]


@pytest.mark.parametrize("out_dtype", [None, torch.bfloat16], ids=str)
def test_host_rows_dequantizes_only_its_rows(out_dtype, monkeypatch):
    data, table = random_rows(Type.Q6_K, 500, 256), GGMLOps.Embedding(500, 256)
    table.load_state_dict({"weight": GGMLTensor.pack(torch.tensor(data), Type.Q6_K, (500, 256))})
    dequantized, dequantize = [], dispatch.dequantize
    monkeypatch.setattr(
        dispatch,
        "dequantize",
        lambda rows, *rest: dequantized.append(len(rows)) or dequantize(rows, *rest),
    )
    ids = torch.tensor([[499, 3]])
    expected = torch.from_numpy(gguf.dequantize(data, Type.Q6_K))[ids].to(out_dtype)
    found = table.host_rows(ids, out_dtype=out_dtype)
    assert torch.equal(found, expected) and found.dtype == expected.dtype and dequantized == [2]


@pytest.mark.skipif(COMFYUI_VERSION < (0, 42), reason="what ComfyUI has only from 0.42 on")
def test_comfyui_finds_the_disk_of_each_file(unets, encoders, monkeypatch):
    asked = []
    monkeypatch.setattr("comfy.storage.model_fast_disk", lambda paths: asked.extend(paths) or False)
    assert load_two_files(unets, encoders, monkeypatch) == set(asked)


def load_two_files(unets, encoders, monkeypatch):
    paths = [
        Model.of(weights_of("flux"), "flux").quantized().write(unets / "m.gguf"),
        CASES["gemma2"].install(encoders, monkeypatch),
    ]
    UnetLoaderGGUF().load_unet("m.gguf")
    CLIPLoaderGGUF().load_clip("model.gguf", "lumina2")
    return set(map(os.path.realpath, paths))


def test_every_weight_still_names_its_file_when_comfyui_gets_it(unets, encoders, monkeypatch):
    """Any copy or conversion on the way would lose the mark that the test above needs."""
    seen = set()

    def noting(name, state_dicts_of):
        load = getattr(comfy.sd, name)

        def noted(*args, **options):
            for weights in state_dicts_of(*args, **options):
                seen.update(w.untyped_storage()._comfy_source_path for w in weights.values())
            return load(*args, **options)

        monkeypatch.setattr(comfy.sd, name, noted)

    noting("load_diffusion_model_state_dict", lambda weights, **_: [weights])
    noting("load_text_encoder_state_dicts", lambda state_dicts, **_: state_dicts)
    assert load_two_files(unets, encoders, monkeypatch) == seen
