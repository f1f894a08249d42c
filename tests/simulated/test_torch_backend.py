"""The last resort on a GPU: its values, what it moves, and devices on which torch is wrong."""

import importlib
import os
import sys
import types

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.quant import dispatch
from lazygguf.quant.backends import selection, tiles, torch_ops
from lazygguf.quant.backends.interface import FLOAT_DTYPES
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from lazygguf.quantize.blocks.packing import QUANTIZERS
from lazygguf.quantize.blocks.rows import quantize_rows
from support import marks
from support.files import error
from support.ggml import reference_values
from support.simulated.device import DEVICE, STATE, counting

pytestmark = pytest.mark.usefixtures("fresh_choices")
each_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)

# For one of Flux's matrices in bfloat16: the most launches, and the bytes for each weight that
# ComfyUI-GGUF's dequantizer moves. The last test measures those again, given a checkout of it.
SHAPE = (12288, 3072)
LIMITS = {
    "Q8_0": (6, 7.1),
    "Q4_0": (16, 14.6),
    "Q4_K": (43, 15.3),
    "Q5_K": (73, 23.4),
    "Q6_K": (37, 23.1),
}


@pytest.fixture(params=[(), ("signed shift", "unwritten slice")], ids=["sound", "apple"])
def faults(request, monkeypatch):
    monkeypatch.setattr(STATE, "faults", set(request.param))


def test_the_simulated_faults_are_real(monkeypatch):
    monkeypatch.setattr(STATE, "faults", {"signed shift", "unwritten slice"})
    assert (torch.tensor([255], dtype=torch.uint8).to(DEVICE) >> 4).item() == 255
    ones = torch.ones(2, 2).to(DEVICE)
    assert not torch.mm(ones, ones, out=ones.new_empty(2, 4)[:, :2]).any()


@each_format
@pytest.mark.parametrize("dtype", marks.everyday(FLOAT_DTYPES, [torch.bfloat16], ids=str))
def test_arbitrary_bytes_dequantize_to_gguf_pys_values(fmt, dtype, faults):
    packed = np.random.default_rng(1).integers(0, 256, (33, 768 // fmt.size * fmt.nbytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(reference_values(packed, fmt.qtype)).to(dtype)
    found = dispatch.dequantize(torch.from_numpy(packed).to(DEVICE), fmt.qtype, dtype).cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert selection.choose(DEVICE, fmt, dtype).name == "torch"


@pytest.fixture
def intel(monkeypatch):
    monkeypatch.setattr(STATE, "faults", {"crashing shift"})
    monkeypatch.setattr("lazygguf.quant.byte_shifts.DEVICE_TYPES", ("sim",))
    with pytest.raises(SystemExit):
        torch.ones(1, dtype=torch.uint8).to(DEVICE) << 4


@each_format
def test_no_bytes_are_shifted_on_an_intel_gpu(fmt, intel):
    packed = random_rows(fmt.qtype, 3, 768)
    found = dispatch.dequantize(torch.from_numpy(packed).to(DEVICE), fmt.qtype, torch.float32)
    assert torch.equal(found.cpu(), torch.from_numpy(reference_values(packed, fmt.qtype)))
    assert selection.choose(DEVICE, fmt, torch.float32).name == "torch"


@pytest.mark.parametrize("qtype", QUANTIZERS, ids=lambda qtype: qtype.name)
def test_nor_to_quantize_there(qtype, intel):
    rows = torch.arange(2 * 256.0).sin().view(2, 256)
    packed = quantize_rows(rows.to(DEVICE), qtype).cpu().numpy()
    on_the_cpu = reference_values(quantize_rows(rows, qtype).numpy(), qtype)
    assert np.allclose(reference_values(packed, qtype), on_the_cpu, atol=1e-3)


@pytest.mark.parametrize(("tokens", "is_whole"), [(511, False), (512, True)])
def test_cuda_gets_a_whole_output_for_a_bias_where_the_weight_is_no_larger(
    tokens, is_whole, monkeypatch
):
    """cuBLAS fuses no bias into a slice of columns."""
    monkeypatch.setattr(tiles, "GPU_TILE_BYTES", 16 * 512 * 4)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda self: self.device == DEVICE))
    packed, outputs, addmm = random_rows(Type.Q4_K, 53, 512), [], torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *a, out: outputs.append(out) or addmm(*a, out=out))
    x, bias = torch.arange(tokens * 512.0).sin().view(tokens, 512), torch.arange(53.0)
    operands = (each.to(DEVICE) for each in (x, torch.from_numpy(packed)))
    found = tiles.tiled_linear(torch_ops, *operands, FORMATS[Type.Q4_K], bias.to(DEVICE))
    expected = x @ torch.from_numpy(reference_values(packed, Type.Q4_K)).T + bias
    assert error(found.cpu(), expected) < 1e-5
    assert [out.is_contiguous() for out in outputs] == ([True] if is_whole else [False] * 4)


@pytest.mark.parametrize("biased", [False, True])
def test_a_matmul_of_several_tiles(biased, faults, monkeypatch):
    monkeypatch.setattr(tiles, "GPU_TILE_BYTES", 16 * 512 * 4)
    packed = random_rows(Type.Q2_K, 53, 512)
    x, bias = torch.arange(5 * 512.0).sin().view(5, 512), torch.arange(53.0) / 53
    weight = torch.from_numpy(reference_values(packed, Type.Q2_K))
    found = dispatch.linear(
        x.to(DEVICE),
        torch.from_numpy(packed).to(DEVICE),
        Type.Q2_K,
        bias.to(DEVICE) if biased else None,
    )
    assert error(found.cpu(), x @ weight.T + bias * biased) < 1e-5
    assert selection.choose(DEVICE, FORMATS[Type.Q2_K], torch.float32).name == "torch"


def break_dequantizing(monkeypatch):
    addcmul = torch.addcmul
    monkeypatch.setattr(torch, "addcmul", lambda *args, out: addcmul(*args, out=out, value=2))
    return "weights differ"


def break_later_tiles(monkeypatch):
    """The fault that only a weight of several tiles shows, on a device that is trusted with it."""
    monkeypatch.setattr(STATE, "faults", {"unwritten slice"})
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda self: self.device == DEVICE))
    return "tiled products differ"


@pytest.mark.parametrize("break_torch", [break_dequantizing, break_later_tiles])
def test_where_torch_itself_is_wrong_the_cpu_takes_over(break_torch, monkeypatch, caplog, command):
    reason = break_torch(monkeypatch)
    monkeypatch.setattr(tiles, "GPU_TILE_BYTES", 16 * 256 * 4)
    packed = random_rows(Type.Q4_K, 40, 256)
    weight, x = torch.from_numpy(reference_values(packed, Type.Q4_K)), torch.ones(30, 256)
    packed = torch.from_numpy(packed).to(DEVICE)
    assert torch.equal(dispatch.dequantize(packed, Type.Q4_K, torch.float32).cpu(), weight)
    assert error(dispatch.linear(x.to(DEVICE), packed, Type.Q4_K).cpu(), x @ weight.T) < 1e-5
    (warning,) = caplog.messages
    assert "using cpu in place of the torch kernel on sim:0" in warning and reason in warning

    formats = {qtype: FORMATS[qtype] for qtype in (Type.Q8_0, Type.Q4_K)}
    monkeypatch.setattr("lazygguf.cli.doctor.FORMATS", formats)
    status, output, _ = command("doctor", "--device", "sim")
    (row,) = [line for line in output.splitlines() if line.startswith("Q4_K")]
    assert status == 1 and row.split()[1:3] == ["cpu", "cpu"] and reason in row


def test_doctor_checks_torch_behind_a_better_backend(rank, warm_gpu, command, monkeypatch):
    rank(warm_gpu)
    monkeypatch.setattr("lazygguf.cli.doctor.FORMATS", {Type.Q4_K: FORMATS[Type.Q4_K]})
    status, output, _ = command("doctor", "--device", "sim")
    row = output.splitlines()[-1].split(maxsplit=4)
    assert status == 0 and row == ["Q4_K", "generated", "generated", "yes", "passed its self-check"]
    reason = break_dequantizing(monkeypatch)
    assert f"torch: its Q4_K {reason}" in command("doctor", "--device", "sim")[1]


def measured(dequantize, name):
    """The launches, and for each weight the bytes moved and held beyond the result."""
    packed = torch.from_numpy(random_rows(Type[name], *SHAPE)).to(DEVICE)
    dequantize(packed[:1])
    counts, weights = counting(), SHAPE[0] * SHAPE[1]
    before, dense = counts.peak, dequantize(packed)
    assert dense.shape == SHAPE and dense.dtype == torch.bfloat16 and counts.waits == 0
    return counts.launches, counts.traffic / weights, counts.peak - before - dense.nbytes


@pytest.mark.parametrize("name", marks.everyday(LIMITS, ["Q4_K"], marks.full_size))
def test_launches_and_traffic(name):
    launches, traffic, scratch = measured(
        lambda packed: dispatch.dequantize(packed, Type[name], torch.bfloat16), name
    )
    print(f"{name}: {launches} launches, {traffic:.1f} bytes a weight, {scratch >> 20} MiB")
    assert launches <= LIMITS[name][0] and traffic <= LIMITS[name][1]
    assert scratch <= 3.5 * torch_ops.GPU_STEP


@marks.other_programs
@pytest.mark.skipif("COMFYUI_GGUF_PATH" not in os.environ, reason="needs COMFYUI_GGUF_PATH")
@pytest.mark.parametrize("name", LIMITS)
def test_the_limits_are_comfyui_ggufs(name, monkeypatch):
    package = types.ModuleType("peer")
    package.__path__ = [os.environ["COMFYUI_GGUF_PATH"]]
    monkeypatch.setitem(sys.modules, "peer", package)
    peer = importlib.import_module("peer.dequant")

    def dequantize(packed):
        vars(packed).update(tensor_type=Type[name], tensor_shape=(len(packed), SHAPE[1]))
        return peer.dequantize_tensor(packed, torch.bfloat16)

    launches, traffic, scratch = measured(dequantize, name)
    print(f"{name}: {launches} launches, {traffic:.1f} bytes a weight, {scratch >> 20} MiB")
    assert round(traffic, 1) == LIMITS[name][1]
