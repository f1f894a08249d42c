"""The Python names that releases have documented, with their arguments and results."""

import gguf
import numpy as np
import pytest
import torch

from lazygguf import dequant, errors, loader, ops
from support.files import Model, assert_same
from support.originals import FIXTURES, comfy_weights, projector_of


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl"])
def test_gguf_clip_loader(name, tmp_path):
    path, mmproj = tmp_path / "model.gguf", tmp_path / "mmproj.gguf"
    path.write_bytes((FIXTURES / f"{name}.gguf").read_bytes())
    mmproj.write_bytes(projector_of(name).read_bytes())
    whole = comfy_weights(name)
    text_only = {key: value for key, value in whole.items() if not key.startswith("visual.")}
    assert_same(loader.gguf_clip_loader(str(path)), whole)
    assert_same(loader.gguf_clip_loader(path=path, mmproj="auto"), whole)
    assert_same(loader.gguf_clip_loader(path, mmproj), whole)
    assert_same(loader.gguf_clip_loader(path, mmproj=None), text_only)
    assert_same(loader.gguf_clip_loader(path, "none"), text_only)


def test_the_tokenizer_comes_where_comfyui_wants_one():
    weights = loader.gguf_clip_loader(FIXTURES / "gemma2.gguf")
    assert weights["spiece_model"].dtype == torch.uint8


def test_gguf_sd_loader_and_its_tensors(tmp_path):
    values = np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
    names = [f"model.diffusion_model.{name}" for name in ("packed", "half", "float")]
    tensors = dict(zip(names, [values, values.astype(np.float16), values], strict=True))
    model = Model("flux", {"config": "{}"}, tensors).quantized(only="packed")
    state_dict, extra = loader.gguf_sd_loader(path=model.write(tmp_path / "m.gguf"))
    assert list(state_dict) == names and extra["arch_str"] == "flux"
    assert extra["metadata"] == {"general.architecture": "flux", "config": "{}"}

    packed, half, single = state_dict.values()
    assert [dequant.is_quantized(tensor=t) for t in (packed, half, single)] == [True, False, False]
    assert type(half) is type(single) is torch.Tensor and half.dtype == torch.float16
    assert isinstance(packed, ops.GGMLTensor) and (packed.shape, packed.nbytes) == ((2, 64), 4 * 34)
    assert (packed.tensor_type, packed.tensor_shape) == (gguf.GGMLQuantizationType.Q8_0, (2, 64))

    for tensor, name in zip(state_dict.values(), names, strict=True):
        dense = dequant.dequantize_tensor(tensor=tensor, dtype=torch.float32)
        assert type(dense) is torch.Tensor and torch.equal(dense, model.dense()[name].float())
    relabelled = packed.to(torch.bfloat16)
    assert torch.equal(dequant.dequantize_tensor(relabelled, torch.float32), packed.dequantize())


@pytest.mark.parametrize("load", [loader.gguf_clip_loader, loader.gguf_sd_loader])
def test_every_refusal_is_a_gguf_error(load, tmp_path):
    assert issubclass(errors.GGUFError, ValueError)
    with pytest.raises(errors.GGUFError, match=r"absent\.gguf"):
        load(tmp_path / "absent.gguf")
