"""Every backend against gguf-py and the torch path."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.quant import dispatch
from lazygguf.quant.backends import selection, self_check, tiles
from lazygguf.quant.backends.interface import FLOAT_DTYPES, NotInstalled
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from support.files import error
from support.ggml import reference_values

GPUS = [name for name in ("cuda", "mps", "xpu") if getattr(torch, name).is_available()]


BACKENDS = [
    (where, backend)
    for where in ("cpu", *GPUS)
    for backend in selection.backends_for(torch.device(where))
]


def case(where, backend, *dtype):
    """benchmarks/gpu.py picks a backend's cases by this id and this mark."""
    name = "-".join([backend.name, where, *map(str, dtype)])
    return pytest.param(
        (where, backend), *dtype, id=name, marks=[pytest.mark.gpu] * (where != "cpu")
    )


def each_backend_in(dtypes):
    """Each backend, in those of the dtypes that it computes in."""
    cases = [
        case(where, b, dtype) for where, b in BACKENDS for dtype in dtypes if dtype in b.dtypes
    ]
    return pytest.mark.parametrize(("device", "dtype"), cases, indirect=["device"])


each_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)


@pytest.fixture(params=[case(*each) for each in BACKENDS])
def device(request, monkeypatch):
    """A device with one backend forced, so that a faulty kernel cannot hide behind its fallback."""
    where, backend = request.param
    try:
        kernels = backend.load()
    except NotInstalled as reason:
        pytest.skip(str(reason))

    def forced(device, fmt, dtype):
        assert dtype in backend.dtypes
        return selection.Choice(backend.name, kernels, {})

    monkeypatch.setattr(dispatch, "choose", forced)
    monkeypatch.setattr(tiles, "CPU_TILE_BYTES", 16 * 768 * 4)
    monkeypatch.setattr(tiles, "GPU_TILE_BYTES", 16 * 768 * 4)
    return where


def sample(fmt, rows, width):
    packed = random_rows(fmt.qtype, rows, width)
    return torch.from_numpy(packed), torch.from_numpy(reference_values(packed, fmt.qtype))


@each_format
def test_arbitrary_bytes_dequantize_to_gguf_pys_bits(fmt, device):
    packed = np.random.default_rng(1).integers(0, 256, (33, 768 // fmt.size * fmt.nbytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(reference_values(packed, fmt.qtype))
        found = dispatch.dequantize(
            torch.from_numpy(packed).to(device), fmt.qtype, torch.float32
        ).cpu()
    assert torch.equal(found.isnan(), expected.isnan())
    # A GPU may flush MXFP4's subnormal scales to zero.
    compared = ~expected.isnan() if device == "cpu" else expected.abs() > 1e-36
    assert torch.equal(found.view(torch.int32)[compared], expected.view(torch.int32)[compared])


@each_format
@each_backend_in([torch.float16, torch.bfloat16])
def test_narrow_types_round_once(fmt, dtype, device):
    packed, expected = sample(fmt, 3, 256)
    found = dispatch.dequantize(packed.to(device), fmt.qtype, dtype).cpu()
    assert torch.equal(found, expected.to(dtype))


@each_format
def test_matmuls_of_odd_shapes(fmt, device):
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
    assert dispatch.dequantize(packed[:0], fmt.qtype, torch.float32).shape == (0, 256)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("qtype", [Type.Q4_K, Type.F16, Type.BF16], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize("tokens", [1, 40])
def test_narrow_matmuls(qtype, dtype, tokens, device):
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


@pytest.mark.parametrize("qtype", [Type.Q4_K, Type.Q5_1, Type.F16], ids=lambda qtype: qtype.name)
def test_views_at_odd_offsets(qtype, device):
    """A file's alignment may be as little as two bytes."""
    packed, weight = sample(FORMATS[qtype], 5, 256)
    shifted = torch.cat([packed.new_zeros(2), packed.flatten()]).to(device)[2:].view(5, -1)
    x = torch.arange(257.0).sin().to(device)[1:].view(1, 256)
    assert torch.equal(dispatch.dequantize(shifted, qtype, torch.float32).cpu(), weight)
    assert error(dispatch.linear(x, shifted, qtype).cpu(), x.cpu() @ weight.T) < 1e-5


@each_backend_in(FLOAT_DTYPES)
def test_passes_its_self_check(dtype, device):
    fmt, device = FORMATS[Type.Q4_K], torch.empty(0, device=device).device
    kernels = dispatch.choose(device, fmt, dtype).kernels
    assert self_check.find_mismatch(kernels, device, fmt, dtype) is None


NO_CARD = pytest.param(None, marks=[pytest.mark.gpu, pytest.mark.skip("needs a GPU")])
on_cuda = pytest.mark.parametrize(
    "device", [case(*each) for each in BACKENDS if each[0] == "cuda"] or [NO_CARD], indirect=True
)


@on_cuda
def test_offsets_past_two_billion_weights(device):
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GB of GPU memory")
    packed, weight = sample(FORMATS[Type.Q8_0], 1025, 4096)
    packed = packed.cuda().repeat(513, 1)
    last_rows = dispatch.dequantize(packed, Type.Q8_0, torch.float16)[-1025:].cpu()
    assert torch.equal(last_rows, weight.half())
    found = dispatch.linear(torch.ones(1, 4096, device="cuda"), packed, Type.Q8_0)[0, -1025:]
    assert error(found.cpu(), weight.sum(1)) < 1e-5


@pytest.mark.parametrize("tokens", [1, 40])
@on_cuda
def test_a_cuda_graph_captures_it(tokens, device):
    """A capture fails if anything waits, and misses what runs on another stream."""
    packed, weight = sample(FORMATS[Type.IQ4_XS], 21, 512)
    packed, x = packed.cuda(), torch.zeros(tokens, 512, device="cuda")
    dispatch.linear(x, packed, Type.IQ4_XS)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = dispatch.linear(x, packed, Type.IQ4_XS)
    x.fill_(1)
    graph.replay()
    assert error(found.cpu(), weight.sum(1).expand(tokens, -1)) < 1e-5


@on_cuda
def test_the_last_gpu_from_a_new_thread(device):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    packed, weight = sample(FORMATS[Type.Q5_K], 3, 256)
    with ThreadPoolExecutor() as pool:
        found = pool.submit(dispatch.dequantize, packed.to(last), Type.Q5_K, torch.float32).result()
    assert found.device == last and torch.equal(found.cpu(), weight)


def test_the_torch_path_never_holds_the_whole_weight(monkeypatch, fresh_choices):
    monkeypatch.setenv("LAZYGGUF_KERNELS", "torch")
    packed = torch.from_numpy(random_rows(Type.Q4_K, 4096, 2048))
    with torch.profiler.profile(profile_memory=True) as profile:
        dispatch.linear(torch.ones(8, 2048), packed, Type.Q4_K)
    assert (
        0 < max(event.self_cpu_memory_usage for event in profile.events()) <= tiles.CPU_TILE_BYTES
    )


def test_the_portable_thread_pool_gives_the_same_matmul(monkeypatch):
    pytest.importorskip("llvmlite")
    from lazygguf.quant.backends import llvm_kernels as llvm
    from lazygguf.quant.backends import llvm_runtime

    monkeypatch.setattr(torch.backends.openmp, "is_available", lambda: False)
    monkeypatch.setattr(llvm_runtime, "_launcher", llvm_runtime._launcher.build)
    packed, weight = sample(FORMATS[Type.Q6_K], 500, 256)
    x = torch.ones(20, 256)
    assert error(llvm.matmul(x, packed, FORMATS[Type.Q6_K]), x @ weight.T) < 1e-5
