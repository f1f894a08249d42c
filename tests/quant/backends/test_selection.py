"""Which backend runs, and what happens when one is absent or faulty."""

import logging
import subprocess
import sys
import types

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.quant import dispatch
from lazygguf.quant.backends import gpu_libraries, ranking, selection, self_check, torch_ops
from lazygguf.quant.backends.interface import Backend, NotInstalled
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from support import marks, pack
from support.ggml import reference_values

pytestmark = pytest.mark.usefixtures("fresh_choices")

CPU, Q4_K = torch.device("cpu"), FORMATS[Type.Q4_K]


def right_matmul(x, packed, fmt):
    weight = x.new_empty(len(packed), x.shape[1])
    torch_ops.dequantize(packed, fmt, weight)
    return x @ weight.T


def backend(name, **changes):
    parts = dict(FUSED_TOKENS=2, dequantize=torch_ops.dequantize, matmul=right_matmul) | changes
    return Backend(name, "cpu", lambda: types.SimpleNamespace(**parts))


def raising(error):
    def fail(*_):
        raise error

    return fail


def one_wrong_weight(packed, fmt, out):
    torch_ops.dequantize(packed, fmt, out)
    out[-1, -1] += 1e-6


def wrong_in_a_short_tile(packed, fmt, out):
    torch_ops.dequantize(packed, fmt, out)
    if len(packed) < self_check.TILE_ROWS:
        out.zero_()


FAULTY = {
    "weights differ": backend("first", dequantize=one_wrong_weight),
    "fused products differ": backend("first", matmul=lambda *a: right_matmul(*a) * 1.001),
    "tiled products differ": backend("first", dequantize=wrong_in_a_short_tile),
    "RuntimeError: no compiler": backend("first", dequantize=raising(RuntimeError("no compiler"))),
    "OSError: no library": Backend("first", "cpu", raising(OSError("no library"))),
}


@pytest.mark.parametrize("reason", FAULTY)
def test_a_faulty_backend_warns_once_and_gives_way_to_the_next(reason, monkeypatch, caplog):
    monkeypatch.setattr(ranking, "BACKENDS", [FAULTY[reason], backend("second")])
    with caplog.at_level(logging.WARNING):
        for qtype in (Type.Q4_K, Type.Q6_K, Type.Q4_K):
            packed = random_rows(qtype, 3, 256)
            found = dispatch.dequantize(torch.from_numpy(packed), qtype, torch.float32)
            assert torch.equal(found, torch.from_numpy(reference_values(packed, qtype)))
    (warning,) = caplog.messages
    assert "using second in place of the first kernel on cpu" in warning and reason in warning


def test_what_is_not_installed_is_passed_over_in_silence(monkeypatch, caplog):
    absent = Backend("first", "cpu", raising(NotInstalled("it is not installed")))
    monkeypatch.setattr(ranking, "BACKENDS", [absent])
    choice = selection.choose(CPU, Q4_K, torch.float32)
    assert choice == ("torch", torch_ops, {"first": "it is not installed"}) and not caplog.messages


def test_a_lack_of_memory_is_not_held_against_a_backend(monkeypatch):
    short = backend("first", dequantize=raising(torch.OutOfMemoryError("CUDA out of memory")))
    monkeypatch.setattr(ranking, "BACKENDS", [short])
    with pytest.raises(torch.OutOfMemoryError):
        selection.choose(CPU, Q4_K, torch.float32)
    monkeypatch.setattr(ranking, "BACKENDS", [backend("first")])
    assert selection.choose(CPU, Q4_K, torch.float32).name == "first"


@pytest.mark.parametrize(
    ("setting", "name"), [("second", "second"), ("torch", "torch"), ("triton", "first")]
)
def test_the_environment_can_name_a_backend(setting, name, monkeypatch):
    monkeypatch.setattr(ranking, "BACKENDS", [backend("first"), backend("second")])
    monkeypatch.setenv("LAZYGGUF_KERNELS", setting)
    assert selection.choose(CPU, Q4_K, torch.float32).name == name


def test_the_chosen_backend_does_the_work(monkeypatch):
    calls = []
    spy = backend(
        "first",
        dequantize=lambda *a: calls.append("dequantize") or torch_ops.dequantize(*a),
        matmul=lambda *a: calls.append("matmul") or right_matmul(*a),
    )
    monkeypatch.setattr(ranking, "BACKENDS", [spy])
    selection.choose(CPU, Q4_K, torch.float32)
    calls.clear()
    for tokens in (2, 3):
        packed = torch.from_numpy(random_rows(Type.Q4_K, 3, 256))
        dispatch.linear(torch.ones(tokens, 256), packed, Type.Q4_K)
    assert calls == ["matmul", "dequantize"]


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)
def test_with_llvmlite_the_cpu_runs_compiled_kernels(fmt, monkeypatch):
    pytest.importorskip("llvmlite")
    monkeypatch.delenv("LAZYGGUF_KERNELS", raising=False)
    assert selection.choose(CPU, fmt, torch.float32).name == "llvm"
    monkeypatch.setattr(torch_ops, "dequantize", None)
    packed = random_rows(fmt.qtype, 3, 256)
    found = dispatch.linear(torch.eye(256), torch.from_numpy(packed), fmt.qtype)
    assert torch.equal(found.T, torch.from_numpy(reference_values(packed, fmt.qtype)))


def test_the_order_on_a_card():
    names = [backend.name for backend in selection.backends_for(torch.device("cuda"))]
    assert names == ["nvrtc", "hiprtc", "torch"]


def test_a_missing_nvrtc_is_a_fault_that_names_it(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    monkeypatch.setattr(ranking._nvrtc, "results", {})
    nvrtc = selection.backends_for(torch.device("cuda"))[0]
    name, _ = gpu_libraries.nvrtc_names("99.0", sys.platform)
    assert name in selection.check_backend(nvrtc, CPU, Q4_K, torch.float32)


TWO_THREADS = """
import runpy, sys, threading
runpy.run_path(sys.argv[1])["import_pack"]()
sys.path.append(sys.argv[2])
import torch
from concurrent.futures import ThreadPoolExecutor
from lazygguf.quant import dispatch
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from support.ggml import reference_values

def first_use(qtype):
    packed = random_rows(qtype, 512, 2048)
    together.wait()
    found = [dispatch.dequantize(torch.from_numpy(packed), qtype, torch.float32) for _ in range(9)]
    expected = torch.from_numpy(reference_values(packed, qtype))
    return all(torch.equal(values, expected) for values in found)

together = threading.Barrier(4)
with ThreadPoolExecutor(4) as pool:
    for qtype in FORMATS:
        assert all(pool.map(first_use, [qtype] * 4)), qtype
"""


@marks.compilers
def test_first_use_from_several_threads(tmp_path):
    """In another process, where nothing is compiled yet and a crash is only a failure."""
    command = [sys.executable, "-c", TWO_THREADS, pack.__file__, pack.ROOT / "tests"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_llvmlite_is_suggested_once_for_an_encoder_on_the_cpu(monkeypatch, caplog):
    monkeypatch.delenv("LAZYGGUF_KERNELS", raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setitem(sys.modules, "llvmlite", None)  # As if it were not installed.
    selection.suggest_llvmlite(torch.device("meta"))
    assert caplog.messages == []
    for _ in range(2):
        selection.suggest_llvmlite(CPU)
    (message,) = caplog.messages
    assert message.endswith(f"{sys.executable} -m pip install llvmlite")
