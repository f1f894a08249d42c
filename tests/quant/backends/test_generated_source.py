"""The generated GPU source: on the CPU under sanitizers, and through the real GPU compilers."""

import ctypes
import re
import struct
import subprocess
import types

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.torch_version import TorchVersion

from lazygguf.quant.backends import c_source, gpu_libraries, metal_kernels
from lazygguf.quant.backends.gpu_vendors import Amd, Nvidia
from lazygguf.quant.backends.interface import FLOAT_DTYPES
from lazygguf.quant.backends.rtc_kernels import RtcKernels
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from support import gpu_on_cpu, marks
from support.files import error
from support.ggml import reference_values

# Only the loads and stores depend on the dtype, so only these formats meet all dtypes everywhere.
IN_ALL_DTYPES = (Type.Q4_K, Type.IQ2_XXS)


def each_format(*everyday):
    formats = marks.everyday(
        list(FORMATS.values()),
        [FORMATS[q] for q in everyday],
        marks.compilers,
        lambda fmt: fmt.name,
    )
    return pytest.mark.parametrize("fmt", formats)


def one_dtype(fmt, turn=0):
    """Over three turns a format meets all three types, without the whole product."""
    return FLOAT_DTYPES[(fmt.qtype + turn) % 3]


def dtypes_for(fmt, turn=0):
    return FLOAT_DTYPES if fmt.qtype in IN_ALL_DTYPES else [one_dtype(fmt, turn)]


def run_sanitized(program, kernel, blocks, threads, buffers, numbers=()):
    """`buffers` are (address, size). The program gets each as an allocation of just that size."""
    files = [program.with_name(f"buffer{i}") for i in range(len(buffers))]
    for file, (address, size) in zip(files, buffers, strict=True):
        file.write_bytes(ctypes.string_at(address, size))
    arguments = [kernel, blocks, threads, *(f"@{file}" for file in files), *numbers]
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]
    for file, (address, size) in zip(files, buffers, strict=True):
        ctypes.memmove(address, file.read_bytes(), size)


class SanitizedVendor:
    """Takes the backend's own launches. `sizes` says how long each buffer is."""

    def __init__(self, folder):
        self.folder, self.sizes = folder, ()

    def load(self, source, names, device):
        self.program = gpu_on_cpu.build(source, self.folder, *gpu_on_cpu.SANITIZED)
        return {name: name for name in names}

    def launch(self, kernel, device, blocks, threads, *arguments):
        buffers = list(zip(arguments, self.sizes, strict=False))
        run_sanitized(self.program, kernel, blocks, threads, buffers, arguments[len(buffers) :])


def arbitrary_blocks(fmt, dtype):
    """Any bytes at all, with gguf-py's values. No size fills its last block of threads."""
    size = max(fmt.size, 32)
    for rows, blocks in ((1, 1), (7, 3), (67, 5)):
        shape = (rows, blocks * size // fmt.size * fmt.nbytes)
        packed = np.random.default_rng(rows).integers(0, 256, shape, np.uint8)
        with np.errstate(all="ignore"):
            expected = torch.from_numpy(reference_values(packed, fmt.qtype)).to(dtype)
        yield torch.tensor(packed), expected


def assert_same_bits(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    bits = torch.int32 if found.dtype == torch.float32 else torch.int16
    assert torch.equal(found.view(bits)[~found.isnan()], expected.view(bits)[~found.isnan()])


# Between them, these three use all that the C reader can do, and every dtype.
EVERYDAY_BUILDS = [
    (Type.Q4_K, torch.bfloat16),
    (Type.IQ2_XXS, torch.float16),
    (Type.MXFP4, torch.float32),
]
BUILDS = [(fmt.qtype, dtype) for fmt in FORMATS.values() for dtype in dtypes_for(fmt)]


@pytest.mark.parametrize(
    "build",
    marks.everyday(BUILDS, EVERYDAY_BUILDS, marks.compilers, lambda b: f"{b[0].name}-{b[1]}"),
)
def test_equals_gguf_py_under_sanitizers(build, tmp_path):
    fmt, dtype = FORMATS[build[0]], build[1]
    vendor = SanitizedVendor(tmp_path)
    kernels = RtcKernels(vendor)
    for packed, expected in arbitrary_blocks(fmt, dtype):
        found = torch.full_like(expected, 7)
        vendor.sizes = (packed.nbytes, found.nbytes)
        kernels.dequantize(packed, fmt, found)
        assert_same_bits(found, expected)

    size, generator = max(fmt.size, 32), torch.Generator().manual_seed(0)
    for tokens, rows, width in ((1, 1, size), (3, 5, 3 * size), (kernels.FUSED_TOKENS, 6, 1280)):
        packed = random_rows(fmt.qtype, rows, width)
        x = torch.randn(tokens, width, generator=generator).to(dtype)
        vendor.sizes = (packed.nbytes, x.nbytes, tokens * rows * dtype.itemsize)
        found = kernels.matmul(x, torch.tensor(packed), fmt)
        expected = x.double() @ torch.from_numpy(reference_values(packed, fmt.qtype)).double().T
        assert found.dtype == dtype and error(found, expected) < max(1e-5, torch.finfo(dtype).eps)


@marks.compilers
def test_the_sanitizer_sees_a_thread_past_the_end(tmp_path):
    source = c_source.source(FORMATS[Type.Q8_0], torch.float32)
    assert "piece < pieces" in source
    source = source.replace("piece < pieces", "piece <= pieces")
    program = gpu_on_cpu.build(source, tmp_path, *gpu_on_cpu.SANITIZED)
    buffers = [torch.zeros(size, dtype=torch.uint8) for size in (34, 128)]
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        run_sanitized(program, "dequantize", 1, 128, [(b.data_ptr(), len(b)) for b in buffers], [2])


@each_format(Type.F16, Type.BF16)
def test_the_metal_branch_as_plain_cpp(fmt, tmp_path, monkeypatch):
    """Apple's compiler exists only on a Mac. This checks the branch's logic and its launch."""

    def compile_shader(source):
        options = ("-D__METAL_VERSION__=300", *gpu_on_cpu.SANITIZED)
        program = gpu_on_cpu.build(source, tmp_path, *options)

        def dequantize(*tensors, threads):
            buffers = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
            run_sanitized(program, "dequantize", 1, threads, buffers)

        return types.SimpleNamespace(dequantize=dequantize)

    monkeypatch.setattr(torch.mps, "compile_shader", compile_shader, raising=False)
    monkeypatch.setattr(metal_kernels._shader, "results", {})
    for packed, expected in arbitrary_blocks(fmt, one_dtype(fmt, turn=1)):
        found = torch.full_like(expected, 7)
        metal_kernels.dequantize(packed, fmt, found)
        assert_same_bits(found, expected)


@pytest.fixture(scope="module")
def nvidia():
    return Nvidia(gpu_on_cpu.nvrtc(), driver=None)


@each_format(Type.Q8_0)
def test_nvrtc_compiles_it(fmt, nvidia):
    knows_blackwell = TorchVersion(torch.version.cuda) >= "12.8"
    for turn, capability in enumerate((75, 86, 120 if knows_blackwell else 90)):
        for dtype in dtypes_for(fmt, turn):
            source = c_source.source(fmt, dtype)
            cubin = nvidia.compile(source, f"--gpu-architecture=sm_{capability}", "CUBIN")
            assert cubin.startswith(b"\x7fELF")
            assert b".text.dequantize" in cubin and b".text.matmul" in cubin


def test_a_card_newer_than_nvrtc_gets_ptx_with_the_arguments_that_we_pass(nvidia):
    ptx = nvidia.compile_for_capability(c_source.source(FORMATS[Type.Q4_K], torch.float16), 990)
    entries = dict(re.findall(r"\.entry (\w+)\((.*?)\)", ptx.decode(), re.DOTALL))
    parameters = {name: re.findall(r"\.param \.\w(\d+)", found) for name, found in entries.items()}
    assert parameters == {"dequantize": ["64"] * 3, "matmul": ["64"] * 6}


def test_a_failed_compile_gives_the_compilers_words(nvidia):
    with pytest.raises(RuntimeError, match=r'nvrtc error 6: .*"nonsense" is undefined'):
        nvidia.compile_for_capability("__global__ void k() { nonsense; }", 86)


@each_format()
def test_hiprtc_compiles_it(fmt):
    amd = Amd(gpu_on_cpu.hiprtc(), driver=None)
    for turn, card in enumerate(("gfx1030", "gfx1100", "gfx90a:sramecc+:xnack-")):
        source = c_source.source(fmt, one_dtype(fmt, turn))
        code = amd.compile(source, f"--offload-arch={card}", "Code")
        assert b"\x7fELF" in code and b"dequantize.kd" in code and b"matmul.kd" in code


def elf_section(elf, name):
    start, count, of_names = struct.unpack_from("<40xQ12xHH", elf)
    headers = struct.iter_unpack("<I20xQQ24x", elf[start : start + 64 * count])
    sections = [(name_at, elf[at : at + size]) for name_at, at, size in headers]
    names = sections[of_names][1]
    return next(data for name_at, data in sections if names.startswith(name + b"\0", name_at))


# About a quarter above what NVRTC 13.0 gives, which leaves room for its other versions.
MOST_INSTRUCTIONS = {"Q8_0": 8, "Q4_0": 8.5, "Q4_K": 11, "Q5_K": 15, "Q6_K": 17}
NOP, BRANCH = 0x918, 0x947


@pytest.mark.parametrize("name", marks.everyday(MOST_INSTRUCTIONS, ["Q4_K"], marks.compilers))
def test_instructions_for_a_weight(name, nvidia):
    """On sm_86 an instruction has 16 bytes, and its low 12 bits say what it is."""
    cubin = nvidia.compile_for_capability(c_source.source(FORMATS[Type[name]], torch.bfloat16), 86)
    opcodes = np.frombuffer(elf_section(cubin, b".text.dequantize"), "<u2")[::8] & 0xFFF
    # The only branch is the one after the exit, so a thread runs each instruction once.
    assert (opcodes == BRANCH).sum() == 1
    found = (opcodes != NOP).sum() / 16
    print(f"{name}: {found:.1f} instructions for a weight")
    assert found <= MOST_INSTRUCTIONS[name]


@pytest.mark.parametrize(
    ("version", "platform", "name"),
    [
        ("11.8", "win32", "nvrtc64_112_0.dll"),
        ("12.8", "win32", "nvrtc64_120_0.dll"),
        ("13.0", "win32", "nvrtc64_130_0.dll"),
        ("11.8", "linux", "libnvrtc.so.11.2"),
        ("12.8", "linux", "libnvrtc.so.12"),
    ],
)
def test_nvrtcs_name_on_other_machines(version, platform, name):
    assert gpu_libraries.nvrtc_names(version, platform)[0] == name


def test_hips_names_on_windows():
    names = gpu_libraries.hip_names("6.4.50101-9a6572ae7", "win32")
    assert names == {"hiprtc": "hiprtc0604.dll", "amdhip64": "amdhip64_6.dll"}
