"""The quantizers, read back by gguf-py and measured against ggml's own."""

import logging

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors import safe_open

from lazygguf.cli.devices import default_device
from lazygguf.quantize import devices
from lazygguf.quantize.blocks.gptq import GPTQ, quantize_with_gptq
from lazygguf.quantize.blocks.packing import QUANTIZERS
from lazygguf.quantize.blocks.rows import quantize_rows
from lazygguf.quantize.devices import working_device
from lazygguf.quantize.types import mixes
from support import marks
from support.llama_cpp import ggml_quantize_chunk
from support.sources import smollm2, t5_base

LEGACY = [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0]
each_type = pytest.mark.parametrize("qtype", QUANTIZERS, ids=lambda qtype: qtype.name)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def values_of(packed, qtype):
    return torch.tensor(gguf.dequantize(torch.as_tensor(packed).cpu().numpy(), qtype))


def error(packed, qtype, weight, importance=None):
    roots = 1 if importance is None else importance.sqrt()
    difference = (values_of(packed, qtype) - weight).double() * roots
    return (difference.norm() / (weight.double() * roots).norm()).item()


@pytest.fixture(scope="module")
def real_weights():
    wanted = {
        t5_base(): ["shared.weight", "encoder.block.3.layer.1.DenseReluDense.wo.weight"],
        smollm2(): ["model.layers.11.mlp.down_proj.weight"],
    }
    return [
        safe_open(folder / "model.safetensors", "pt").get_slice(key)[:96].float()
        for folder, keys in wanted.items()
        for key in keys
    ]


# The errors that `ggml_quantize_chunk` leaves in `errors_on_seeded_weights`.
GGML_ERRORS = {
    Type.Q4_0: (0.09987, 0.07376),
    Type.Q4_1: (0.08671, 0.05116),
    Type.Q5_0: (0.04968, 0.03702),
    Type.Q5_1: (0.04181, 0.02499),
    Type.Q8_0: (0.006264, 0.005803),
    Type.Q2_K: (0.3248, 0.1796),
    Type.Q3_K: (0.1681, 0.1172),
    Type.Q4_K: (0.07935, 0.05299),
    Type.Q5_K: (0.04031, 0.02872),
    Type.Q6_K: (0.02016, 0.01489),
    Type.IQ4_NL: (0.08412, 0.06011),
    Type.IQ4_XS: (0.0848, 0.06139),
}


def errors_on_seeded_weights(quantize, qtype):
    """Without and with importance. The weights have long tails, as real ones do."""
    weight = normal(64, 1024) * (normal(64, 1024, seed=1) / 3).exp() / 20
    return [
        error(quantize(weight, qtype, importance), qtype, weight, importance)
        for importance in (None, (1.5 * normal(1024)).exp())
    ]


@pytest.mark.parametrize("qtype", GGML_ERRORS, ids=lambda qtype: qtype.name)
def test_the_error_is_within_2_percent_of_ggmls_recorded_one(qtype):
    errors = zip(errors_on_seeded_weights(quantize_rows, qtype), GGML_ERRORS[qtype], strict=True)
    assert all(ours < 1.02 * theirs for ours, theirs in errors)


@marks.other_programs
def test_the_recorded_errors_are_ggmls():
    for qtype, recorded in GGML_ERRORS.items():
        found = errors_on_seeded_weights(ggml_quantize_chunk, qtype)
        assert found == pytest.approx(recorded, rel=0.005)


@marks.full_size
@each_type
@pytest.mark.parametrize("weighed", [False, True], ids=["plain", "importance"])
def test_on_real_weights_the_error_is_within_2_percent_of_ggmls(qtype, weighed, real_weights):
    for weight in real_weights:
        importance = (1.5 * normal(weight.shape[1])).exp() if weighed else None
        ours, theirs = (
            error(function(weight, qtype, importance), qtype, weight, importance)
            for function in (quantize_rows, ggml_quantize_chunk)
        )
        assert ours < 1.02 * theirs


@pytest.mark.parametrize("qtype", LEGACY, ids=lambda qtype: qtype.name)
def test_legacy_types_have_gguf_pys_scales(qtype):
    weight = normal(64, 96)
    ours, theirs = quantize_rows(weight, qtype).numpy(), gguf.quantize(weight.numpy(), qtype)
    struct = QUANTIZERS[qtype].format.struct.dtype
    assert (ours.view(struct)["d"] == theirs.view(struct)["d"]).mean() > 0.999
    assert error(ours, qtype, weight) <= error(theirs, qtype, weight) * 1.0001


AWKWARD = {
    "constant": torch.full((2, 256), 0.37),
    "negative constant": torch.full((2, 256), -2.5),
    "positive": normal(8, 256).abs() + 1,
    "one value": torch.eye(8, 256) * 3,
    "small": normal(8, 256) * 2e-5,
    "large": normal(8, 256) * 2e4,
    "half zeros": normal(8, 256) * (torch.arange(256) < 128),
}


@each_type
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("importance", [None, torch.zeros(256), torch.arange(256) % 3 + 0.1])
def test_awkward_rows(qtype, name, importance):
    weight, usual = AWKWARD[name], normal(8, 256)
    found = error(quantize_rows(weight, qtype, importance), qtype, weight)
    assert found < 3 * error(quantize_rows(usual, qtype, importance), qtype, usual) + 0.02


@each_type
def test_a_quantizer_has_a_mix_and_a_fallback_for_narrow_rows(qtype):
    names = [name for name, mix in mixes.MIXES.items() if mix.base == qtype]
    assert names and all(qtype.name in gguf.LlamaFileType(mixes.file_type(n)).name for n in names)
    assert gguf.GGML_QUANT_SIZES[QUANTIZERS[qtype].fallback or qtype][0] == 32


@each_type
def test_zeros_stay_zeros(qtype):
    assert not values_of(quantize_rows(torch.zeros(2, 256), qtype), qtype).any()


@pytest.mark.parametrize("qtype", [*QUANTIZERS, Type.F16], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize("value", [1e10, -3e38, torch.inf, torch.nan])
def test_what_a_type_cannot_hold_is_refused(qtype, value):
    weight = normal(2, 256)
    weight[1, 77] = value
    with pytest.raises(OverflowError):
        quantize_rows(weight, qtype)


def matmul_errors(qtype, device="cpu"):
    """The errors of a matmul, with and without GPTQ."""
    weight, mixing = normal(48, 512), normal(64, 512, seed=1)
    x, unseen = (normal(2048, 64, seed=n) @ mixing + normal(2048, 512, seed=n) for n in (2, 3))
    by_gptq = quantize_with_gptq(weight.to(device), qtype, GPTQ((x.T @ x).to(device)))
    both = (by_gptq, quantize_rows(weight, qtype))
    return [(unseen @ (values_of(packed, qtype) - weight).T).norm() for packed in both]


@each_type
def test_gptq_lowers_the_error_of_the_matmul(qtype):
    by_gptq, plain = matmul_errors(qtype)
    assert by_gptq < 0.6 * plain


@each_type
def test_gptq_between_unrelated_columns_changes_nothing(qtype):
    weight = normal(8, 512)
    by_gptq = quantize_with_gptq(weight, qtype, GPTQ(torch.eye(512)))
    plain = quantize_rows(weight, qtype, torch.ones(512))
    assert (by_gptq == plain).float().mean() > 0.999


def test_a_device_that_quantizes_wrongly_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(devices, "_error", lambda _, device, __: 1 + (device.type != "cpu"))
    with caplog.at_level(logging.WARNING):
        assert working_device(torch.device("meta"), [Type.F32, Type.Q4_K]).type == "cpu"
    assert "wrong values" in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(default_device() == "cpu", reason="needs a GPU")
@each_type
def test_a_gpu_does_as_well_as_the_cpu(qtype):
    device, weight = torch.device(default_device()), normal(256, 1024) / 20
    assert working_device(device, [qtype]) == working_device(device, [qtype], True) == device
    importance = normal(1024).exp()
    on_gpu = quantize_rows(weight.to(device), qtype, importance.to(device))
    on_cpu = quantize_rows(weight, qtype, importance)
    assert error(on_gpu, qtype, weight) == pytest.approx(error(on_cpu, qtype, weight), rel=2e-3)
    by_gptq, plain = matmul_errors(qtype, device)
    assert by_gptq < 0.6 * plain
