"""What ComfyUI 0.42 asks of a layer or a state dict, where the tested release does not ask yet."""

import os

import comfy.sd
import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUF
from lazygguf.ops import GGMLOps, GGMLTensor
from lazygguf.quant import dispatch
from lazygguf.quant.samples import random_rows
from support.diffusion import weights_of
from support.files import Model
from support.shrunk import CASES


def test_linear_input_act_is_told_to_call_the_layer():
    assert GGMLOps().Linear(32, 32).comfy_force_forward is True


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


def test_every_weight_names_its_file(unets, encoders, monkeypatch):
    """`comfy.storage.state_dict_fast_disk` reads this to find the disk."""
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
    paths = [
        Model.of(weights_of("flux"), "flux").quantized().write(unets / "m.gguf"),
        CASES["gemma2"].install(encoders, monkeypatch),
    ]
    UnetLoaderGGUF().load_unet("m.gguf")
    CLIPLoaderGGUF().load_clip("model.gguf", "lumina2")
    assert seen == set(map(os.path.realpath, paths))
