"""The Python names that releases have documented, with their arguments and results."""

import copy
import inspect
import platform

import gguf
import numpy as np
import pytest
import torch
from torch.backends.cpu import get_cpu_capability

from lazygguf import dequant, errors, loader, ops
from support.files import Model, assert_same, error
from support.originals import FIXTURES, comfy_weights, projector_of, seeded

Type = gguf.GGMLQuantizationType

SIGNATURES = {
    loader.gguf_clip_loader: ["path", "mmproj='auto'"],
    loader.gguf_sd_loader: ["path", "handle_prefix=None"],
    dequant.dequantize_tensor: ["tensor", "dtype=None", "dequant_dtype=None"],
    dequant.is_quantized: ["tensor"],
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signatures(function):
    parameters = inspect.signature(function).parameters.values()
    found = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    assert found[: len(SIGNATURES[function])] == SIGNATURES[function]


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
    assert (packed.tensor_type, packed.tensor_shape) == (Type.Q8_0, (2, 64))

    for tensor, name in zip(state_dict.values(), names, strict=True):
        dense = dequant.dequantize_tensor(tensor=tensor, dtype=torch.float32)
        assert type(dense) is torch.Tensor and torch.equal(dense, model.dense()[name].float())
    relabelled = packed.to(torch.bfloat16)
    assert torch.equal(dequant.dequantize_tensor(relabelled, torch.float32), packed.dequantize())


def packed_weight(shape, tmp_path):
    """A Q8_0 weight from the loader, and gguf-py's values for it."""
    model = Model.of({"model.w": seeded("w", shape), "other": torch.ones(2)}).quantized()
    weights, _ = loader.gguf_sd_loader(model.write(tmp_path / "m.gguf"), handle_prefix="model.")
    assert list(weights) == ["w"]
    return weights["w"], model.dense()["model.w"]


def test_what_a_packed_weight_can_do(tmp_path):
    weight, dense = packed_weight((8, 64), tmp_path)
    x, ids = seeded("x", (3, 64)), torch.tensor([5, 0])
    assert error(torch.nn.functional.linear(x, weight), x @ dense.T) < 1e-5
    assert torch.equal(torch.nn.functional.embedding(ids, weight), dense[ids])
    assert dequant.is_quantized(copy.deepcopy(weight)) and dequant.is_quantized(copy.copy(weight))
    rounded = dequant.dequantize_tensor(weight, torch.float32, dequant_dtype=torch.bfloat16)
    assert torch.equal(rounded, dense.bfloat16().float())


@pytest.mark.parametrize("choice", ["llvm", "torch"])
def test_the_variable_that_fixes_the_cpus_matmul(choice, fresh_choices, monkeypatch, tmp_path):
    pytest.importorskip("llvmlite")
    if platform.machine() in ("x86_64", "AMD64") and "AVX" not in get_cpu_capability():
        pytest.skip("the llvm backend needs AVX2")
    monkeypatch.setenv("LAZYGGUF_KERNELS", "llvm")
    monkeypatch.setenv("LAZYGGUF_CPU_MATMUL", choice)
    (weight, dense), x = packed_weight((2048, 2048), tmp_path), seeded("x", (32, 2048))
    torch.nn.functional.linear(x[:1], weight)  # The backend's self-check calls torch's matmul.
    with torch.autograd.profiler.profile() as profile:
        found = torch.nn.functional.linear(x, weight)
    ran_in_torch = any(event.name.endswith("mm") for event in profile.function_events)
    assert ran_in_torch == (choice == "torch") and error(found, x @ dense.T) < 1e-5


def test_the_example_that_prints_the_generated_code():
    """That of docs/kernels.md."""
    pytest.importorskip("llvmlite")
    from lazygguf.quant.backends import c_source, llvm_processors, llvm_rows
    from lazygguf.quant.formats import FORMATS

    assert "dequantize" in c_source.source(FORMATS[Type.Q4_K], torch.float16)
    processor = llvm_processors.host()
    module = llvm_rows.format_module(FORMATS[Type.Q4_K], processor.unit)
    machine = processor.machine()
    assert "dot" in machine.emit_assembly(llvm_processors.optimized(module, machine))


def test_a_lack_of_memory_is_no_refusal():
    assert issubclass(errors.OutOfMemory, MemoryError)
    assert not issubclass(errors.OutOfMemory, errors.GGUFError)


@pytest.mark.parametrize("load", [loader.gguf_clip_loader, loader.gguf_sd_loader])
def test_every_refusal_is_a_gguf_error(load, tmp_path):
    assert issubclass(errors.GGUFError, ValueError)
    with pytest.raises(errors.GGUFError, match=r"absent\.gguf"):
        load(tmp_path / "absent.gguf")
