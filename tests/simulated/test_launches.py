"""The nvrtc and hiprtc backends, from a Linear down to what they hand the driver."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.quant import dispatch
from lazygguf.quant.backends import c_source, selection, tiles
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from support import gpu_on_cpu, marks
from support.files import error
from support.simulated.device import DEVICE, MODULE, counting, over
from support.simulated.driver import Launch, SimulatedGpu

Q4_K, STREAM = FORMATS[Type.Q4_K], 0x7E00_0000_0010
BYTES = random_rows(Type.Q4_K, 41, 768)
WEIGHT = torch.from_numpy(gguf.dequantize(BYTES, Type.Q4_K))


@pytest.fixture(params=marks.everyday(["nvrtc", "hiprtc"], ["nvrtc"], marks.compilers))
def gpu(request, rank):
    return rank(SimulatedGpu(getattr(gpu_on_cpu, request.param)()))


both_vendors = pytest.mark.parametrize("gpu", ["nvrtc", "hiprtc"], indirect=True)


@pytest.fixture
def packed():
    return torch.from_numpy(BYTES).to(DEVICE)


def checked(gpu, fmt=Q4_K, dtype=torch.float32):
    assert selection.choose(DEVICE, fmt, dtype).name == "generated"
    gpu.launches.clear()


@both_vendors
def test_a_dequantize_is_one_launch_on_the_current_stream_that_waits_for_nothing(gpu, packed):
    checked(gpu, dtype=torch.bfloat16)
    counts = counting()
    with MODULE.stream(STREAM):
        out = dispatch.dequantize(packed, Type.Q4_K, torch.bfloat16)
    assert (counts.launches, counts.waits, counts.uploaded) == (0, 0, 0)
    arguments = (packed.data_ptr(), out.data_ptr(), 1968)  # 15 blocks of 128 threads, and 48 more.
    assert gpu.launches == [Launch("dequantize", 0, (16, 1, 1), (128, 1, 1), 0, STREAM, arguments)]
    assert torch.equal(out.cpu(), WEIGHT.bfloat16()) and gpu.contexts == []
    (image,) = gpu.images
    assert b"\x7fELF" in image


def test_a_few_tokens_are_one_fused_launch(gpu, packed):
    checked(gpu)
    x = torch.arange(3 * 768.0).sin().view(3, 768).to(DEVICE)
    counts = counting()
    with MODULE.stream(STREAM):
        out = dispatch.linear(x, packed, Type.Q4_K)
    assert (counts.launches, counts.waits, counts.uploaded) == (0, 0, 0)
    arguments = (packed.data_ptr(), x.data_ptr(), out.data_ptr(), 41, 768, 3)
    assert gpu.launches == [Launch("matmul", 0, (11, 1, 1), (128, 1, 1), 0, STREAM, arguments)]
    assert error(out.cpu(), x.cpu() @ WEIGHT.T) < 1e-5


def test_many_tokens_hold_one_tile_at_a_time(gpu, packed, monkeypatch):
    checked(gpu)
    monkeypatch.setattr(tiles, "GPU_TILE_BYTES", 16 * 768 * 4)
    x = torch.arange(9 * 768.0).sin().view(9, 768).to(DEVICE)
    counts = counting()
    before, out = counts.peak, dispatch.linear(x, packed, Type.Q4_K)
    assert counts.waits == 0 and counts.peak - before <= tiles.GPU_TILE_BYTES + 2 * out.nbytes
    rows = [launch.arguments[2] * 16 // 768 for launch in gpu.launches]
    assert rows == [16, 16, 9] and error(out.cpu(), x.cpu() @ WEIGHT.T) < 1e-5


def test_each_device_gets_its_own_module_and_its_own_launches(gpu):
    source = c_source.source(Q4_K, torch.float32)
    for index in (1, 0):
        device = torch.device("sim", index)
        kernel = gpu.vendor.load(source, ["dequantize"], device)["dequantize"]
        gpu.vendor.launch(kernel, device, 1, 128, 0, 0, 0)
    assert [launch.device for launch in gpu.launches] == [1, 0]


def test_first_use_from_threads_that_have_no_context(gpu, packed):
    with ThreadPoolExecutor(4) as pool:
        found = list(
            pool.map(lambda _: dispatch.dequantize(packed, Type.Q4_K, torch.float32), range(4))
        )
    assert all(torch.equal(values.cpu(), WEIGHT) for values in found)
    assert (
        len(gpu.images) == 1 and selection.choose(DEVICE, Q4_K, torch.float32).name == "generated"
    )


def test_a_view_at_an_odd_offset_never_reaches_a_kernel(gpu):
    checked(gpu)
    shifted = torch.from_numpy(np.pad(BYTES.flatten(), (2, 0))).to(DEVICE)[2:].view(41, -1)
    x = torch.ones(769).to(DEVICE)[1:].view(1, 768)
    assert error(dispatch.linear(x, shifted, Type.Q4_K).cpu()[0], WEIGHT.sum(1)) < 1e-5
    assert [address % 16 for address in gpu.launches[0].arguments[:2]] == [0, 0]


@marks.full_size
def test_past_four_billion_weights(gpu, tmp_path):
    """The tensors are sparse files, and the driver runs only the last blocks of threads."""
    fmt, rows, width = FORMATS[Type.Q8_0], (1 << 20) + 3, 4096
    checked(gpu, fmt, torch.float16)

    def sparse(name, dtype, columns):
        return torch.from_numpy(np.memmap(tmp_path / name, dtype, "w+", shape=(rows, columns)))

    packed, out = sparse("packed", np.uint8, width // 32 * 34), sparse("out", np.float16, width)
    last_rows = random_rows(Type.Q8_0, 3, width)
    packed[-3:] = torch.from_numpy(last_rows)
    expected = torch.from_numpy(gguf.dequantize(last_rows, Type.Q8_0))
    gpu.last_blocks_only = 6
    gpu.kernels.dequantize(over(packed), fmt, over(out))
    assert gpu.launches[0].arguments[2] * 16 > 1 << 32 and torch.equal(out[-3:], expected.half())
    x = torch.ones(2, width, dtype=torch.float16).to(DEVICE)
    found = gpu.kernels.matmul(x, over(packed), fmt).cpu()[1, -3:]
    assert error(found, expected.sum(1)) < 1e-3


@pytest.mark.parametrize("function", ["ModuleLoadData", "ModuleGetFunction", "launch"])
def test_a_refusal_by_the_driver_is_one_warning_and_then_torch(function, gpu, packed, caplog):
    function = gpu.vendor.launch_function if function == "launch" else function
    gpu.failures[function] = 209
    for dtype in (torch.float32, torch.float16):
        assert torch.equal(dispatch.dequantize(packed, Type.Q4_K, dtype).cpu(), WEIGHT.to(dtype))
    (warning,) = caplog.messages
    assert "using torch in place of the generated" in warning
    assert f"{function} returned error 209" in warning and gpu.contexts == []
    assert not (gpu.is_amd and gpu.last_error)  # torch's next launch would raise it.


@both_vendors
def test_a_full_gpu_says_so_and_is_tried_again(gpu, packed):
    gpu.failures["ModuleLoadData"] = 2
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        dispatch.dequantize(packed, Type.Q4_K, torch.float32)
    gpu.failures.clear()
    checked(gpu)


def test_a_card_too_old_for_nvrtc(rank, packed, monkeypatch, caplog):
    gpu = rank(SimulatedGpu(gpu_on_cpu.nvrtc()))
    monkeypatch.setattr(MODULE.card, "major", 2)
    assert torch.equal(dispatch.dequantize(packed, Type.Q4_K, torch.float32).cpu(), WEIGHT)
    (warning,) = caplog.messages
    assert "could not be built" in warning and not gpu.images


def test_zludas_nvrtc_is_asked_for_ptx(rank, packed, monkeypatch, caplog):
    """Its other two functions return error 11."""
    compiler = gpu_on_cpu.nvrtc()
    status, absent = compiler.status, ("GetNumSupportedArchs", "GetCUBINSize", "GetCUBIN")
    monkeypatch.setattr(
        compiler, "status", lambda name, *a: 11 if name in absent else status(name, *a)
    )
    gpu = rank(SimulatedGpu(compiler))
    assert torch.equal(dispatch.dequantize(packed, Type.Q4_K, torch.float32).cpu(), WEIGHT)
    assert b".target sm_86" in gpu.images[0] and not caplog.messages
