"""Every backend against gguf-py and the torch path. Triton runs on a GPU or interpreted."""

import importlib.util
import logging
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.quant import dispatch
from lazygguf.quant.backends import selection, torch_ops
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from support.files import error
from support.pack import ROOT

INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
HAS_TRITON = importlib.util.find_spec("triton") is not None
BACKENDS = [("triton", "cpu")] if INTERPRETED else [("torch", "cpu"), ("native", "cpu")]
if not INTERPRETED:
    BACKENDS += [("torch", "cuda"), ("triton", "cuda")] * torch.cuda.is_available()
    BACKENDS += [("torch", "mps")] * torch.backends.mps.is_available()

each_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)


@pytest.fixture(autouse=True)
def fresh_choices():
    yield
    selection.choose.cache_clear()
    selection._warn.cache_clear()


@pytest.fixture(params=BACKENDS, ids="-".join)
def device(request, monkeypatch):
    """A device with one backend forced, so that a faulty kernel cannot hide behind its fallback."""
    name, where = request.param
    backend = None
    if name != "torch":
        _, module, needs = selection.BACKENDS["cuda" if name == "triton" else "cpu"]
        pytest.importorskip(needs)
        backend = importlib.import_module(f"lazygguf.quant.backends.{module}")

    def forced(device, fmt, operation, dtype):
        return selection.Choice(
            name, "forced", backend if backend and dtype in backend.DTYPES else None
        )

    monkeypatch.setattr(dispatch, "choose", forced)
    monkeypatch.setattr(dispatch, "CPU_TILE_BYTES", 16 * 768 * 4)
    monkeypatch.setattr(dispatch, "GPU_TILE_BYTES", 16 * 768 * 4)
    return where


def sample(fmt, rows, width):
    packed = random_rows(fmt.qtype, rows, width)
    return torch.from_numpy(packed), torch.from_numpy(gguf.dequantize(packed, fmt.qtype))


def test_the_formats_are_all_that_gguf_py_decodes():
    assert set(FORMATS) - {Type.F16} == set(gguf.quants._type_traits)
    assert len(FORMATS) == 24 + 1


@each_format
def test_arbitrary_bytes_decode_to_gguf_pys_bits(fmt, device):
    packed = np.random.default_rng(1).integers(0, 256, (33, 768 // fmt.size * fmt.nbytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(packed, fmt.qtype))
        found = dispatch.decode(torch.from_numpy(packed).to(device), fmt.qtype, torch.float32).cpu()
    assert torch.equal(found.isnan(), expected.isnan())
    # A GPU may flush MXFP4's subnormal scales to zero.
    compared = ~expected.isnan() if device == "cpu" else expected.abs() > 1e-36
    assert torch.equal(found.view(torch.int32)[compared], expected.view(torch.int32)[compared])


@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_types_round_once(fmt, dtype, device):
    packed, expected = sample(fmt, 3, 256)
    found = dispatch.decode(packed.to(device), fmt.qtype, dtype).cpu()
    if INTERPRETED and dtype == torch.bfloat16:  # The interpreter truncates, where hardware rounds.
        torch.testing.assert_close(found.float(), expected, rtol=2**-7, atol=1e-30)
    else:
        assert torch.equal(found, expected.to(dtype))


@each_format
def test_products_of_odd_shapes(fmt, device):
    generator = torch.Generator().manual_seed(0)
    shapes = [
        (1, 1, 256),
        (2, 7, 768),
        (3, 5, 256),
        (19, 53, 768),
        (520, 37, 768),
        (1, 3, 3 * max(fmt.size, 32)),
    ]
    for number, (tokens, rows, width) in enumerate(shapes):
        packed, weight = sample(fmt, 2 * rows, width)
        packed, weight = packed.to(device)[::2], weight[::2]
        x = torch.randn(width, tokens, generator=generator).T
        bias = torch.randn(rows, generator=generator) if number % 2 else None
        found = dispatch.linear(
            x.to(device), packed, fmt.qtype, bias if bias is None else bias.to(device)
        )
        assert found.is_contiguous()
        assert error(found.cpu(), torch.nn.functional.linear(x, weight, bias)) < 1e-5


@each_format
def test_empty_input(fmt, device):
    packed = sample(fmt, 3, 256)[0].to(device)
    assert dispatch.linear(torch.empty(0, 256, device=device), packed, fmt.qtype).shape == (0, 3)
    assert dispatch.decode(packed[:0], fmt.qtype, torch.float32).shape == (0, 256)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("qtype", [Type.Q4_K, Type.F16, Type.BF16], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize("tokens", [1, 40])
def test_narrow_products(qtype, dtype, tokens, device):
    packed, weight = sample(FORMATS[qtype], 21, 512)
    x = torch.randn(tokens, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
    found = dispatch.linear(
        x.to(device), packed.to(device), qtype, torch.ones(21, dtype=dtype, device=device)
    )
    assert found.dtype == dtype
    assert error(found.cpu(), x.float() @ weight.T + 1) < torch.finfo(dtype).eps


def test_ragged_float_rows(device):
    packed, weight = sample(FORMATS[Type.F16], 5, 37)
    x = torch.ones(2, 37)
    assert (
        error(dispatch.linear(x.to(device), packed.to(device), Type.F16).cpu(), x @ weight.T) < 1e-6
    )


def test_a_wrong_width_is_refused_before_a_kernel_reads_past_it(device):
    packed, _ = sample(FORMATS[Type.Q8_0], 5, 64)
    with pytest.raises(RuntimeError, match="cannot multiply"):
        dispatch.linear(torch.ones(1, 32, device=device), packed.to(device), Type.Q8_0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_offsets_past_two_billion_weights():
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GB of GPU memory")
    packed, weight = sample(FORMATS[Type.Q8_0], 1025, 4096)
    packed = packed.cuda().repeat(513, 1)
    assert torch.equal(
        dispatch.decode(packed, Type.Q8_0, torch.float16)[-1025:].cpu(), weight.half()
    )
    found = dispatch.linear(torch.ones(1, 4096, device="cuda"), packed, Type.Q8_0)[0, -1025:]
    assert error(found.cpu(), weight.sum(1)) < 1e-5


def test_the_torch_path_never_holds_the_whole_weight(monkeypatch):
    monkeypatch.setenv("LAZYGGUF_KERNELS", "torch")
    packed = torch.from_numpy(random_rows(Type.Q4_K, 4096, 2048))
    with torch.profiler.profile(profile_memory=True) as profile:
        dispatch.linear(torch.ones(8, 2048), packed, Type.Q4_K)
    assert (
        0
        < max(event.self_cpu_memory_usage for event in profile.events())
        <= dispatch.CPU_TILE_BYTES
    )


def test_the_portable_thread_pool_gives_the_same_product(monkeypatch):
    native = pytest.importorskip("lazygguf.quant.backends.llvm_kernels")
    monkeypatch.setattr(torch.backends.openmp, "is_available", lambda: False)
    monkeypatch.setattr(native, "_launcher", native._launcher.__wrapped__)
    packed, weight = sample(FORMATS[Type.Q6_K], 500, 256)
    x = torch.ones(20, 256)
    assert error(native.matmul(x, packed, FORMATS[Type.Q6_K]), x @ weight.T) < 1e-5


def _wrong(packed, fmt, out):
    torch_ops.decode(packed, fmt, out)
    out[-1, -1] += 1e-6


def _unbuildable(packed, fmt, out):
    raise OSError("no compiler")


@pytest.mark.parametrize(("kernel", "reason"), [(_wrong, "differ"), (_unbuildable, "no compiler")])
def test_a_faulty_kernel_warns_once_and_gives_way_to_torch(kernel, reason, monkeypatch, caplog):
    monkeypatch.setattr(
        pytest.importorskip("lazygguf.quant.backends.llvm_kernels"), "decode", kernel
    )
    selection.choose.cache_clear()
    packed, expected = sample(FORMATS[Type.Q4_K], 3, 256)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert torch.equal(dispatch.decode(packed, Type.Q4_K, torch.float32), expected)
    assert [reason in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.skipif(
    not INTERPRETED and not torch.cuda.is_available(), reason="runs in the interpreter"
)
@pytest.mark.parametrize("operation", ["decode", "matmul"])
def test_triton_passes_its_self_check(operation):
    gpu = pytest.importorskip("lazygguf.quant.backends.triton_kernels")
    device = torch.device("cpu" if INTERPRETED else "cuda")
    assert selection.agrees(gpu, device, FORMATS[Type.Q4_K], operation, torch.float16)


@pytest.mark.skipif(INTERPRETED or not HAS_TRITON, reason="needs Triton")
def test_triton_in_its_interpreter():
    """The switch is read when Triton is imported, so this file runs again in another process."""
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-x",
            "-p",
            "no:cacheprovider",
            __file__,
            "-k",
            "triton",
        ],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]
