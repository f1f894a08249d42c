"""The llvm backend for every kind of processor: run with its tiles here, and compiled for it."""

import re
from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType as Type

pytest.importorskip("llvmlite")


from lazygguf.quant.backends import handover, llvm_kernels
from lazygguf.quant.backends.llvm_matmul import Tiling, matmul_drivers, tiling_for
from lazygguf.quant.backends.llvm_processors import AVX2, AVX512, NEON, Processor, host
from lazygguf.quant.backends.llvm_rows import format_module
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from support import marks
from support.assembly import WIDE, X86, assembly
from support.ggml import reference_values

PROCESSORS = {
    Processor("x86_64-pc-windows-msvc", "alderlake", X86 + ",-avx512f"): AVX2,
    Processor("x86_64-unknown-linux-gnu", "znver3", X86): AVX2,
    Processor("x86_64-unknown-linux-gnu", "icelake-server", WIDE): AVX512,
    Processor("x86_64-pc-windows-msvc", "znver4", WIDE): AVX512,
    Processor("arm64-apple-darwin", "apple-m1", ""): NEON,
    Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"): NEON,
}
each_processor = pytest.mark.parametrize(
    "processor", marks.everyday(PROCESSORS, list(PROCESSORS)[::4], marks.compilers, lambda p: p.cpu)
)


@pytest.fixture(params=[AVX2, AVX512, NEON], ids=lambda unit: unit.name)
def unit(request, monkeypatch):
    """LLVM splits or widens its vectors to fit this processor."""
    unit = replace(request.param, byte_lookup=host().unit.byte_lookup)
    monkeypatch.setattr(llvm_kernels, "_unit", lambda: unit)
    return unit


def assert_right(qtype, tokens, rows, width):
    packed = random_rows(qtype, rows, width, seed=tokens)
    x = torch.randn(tokens, width, generator=torch.Generator().manual_seed(rows))
    expected = x.double() @ torch.from_numpy(reference_values(packed, qtype)).double().T
    found = llvm_kernels.matmul(x, torch.from_numpy(packed), FORMATS[qtype])
    assert found.shape == expected.shape and found.is_contiguous()
    assert (found - expected).abs().max() < 1e-5 * x.norm(dim=1).max() * 0.02, (tokens, rows, width)


# `test_kernels.py` runs every format every day, with this processor's own tiles.
@pytest.mark.parametrize(
    "qtype", marks.everyday(FORMATS, [Type.Q4_K, Type.IQ4_NL, Type.F16], ids=lambda q: q.name)
)
def test_every_format(qtype, unit):
    fmt = FORMATS[qtype]
    packed, out = random_rows(fmt.qtype, 29, 768), torch.empty(29, 768)
    llvm_kernels.dequantize(torch.from_numpy(packed), fmt, out)
    assert torch.equal(out, torch.from_numpy(reference_values(packed, fmt.qtype)))
    for tokens in (1, 2, 7):
        assert_right(fmt.qtype, tokens, 29, 768)


def test_every_length_of_the_last_panel_and_block_of_tokens(unit):
    for tokens in [*range(1, 70), 255, 256, 257, 260, 530]:
        assert_right(Type.Q5_1, tokens, 25, 288)


def test_every_length_of_the_last_strip_claim_and_step_of_columns(unit):
    for rows in [*range(1, 27), 97, 1537, 3100]:
        for tokens in (2, 5, 32):
            assert_right(Type.Q4_1, tokens, rows, 32 * (1 + rows % 17))


def test_a_token_that_is_not_finite_spoils_no_other(unit):
    packed = torch.from_numpy(random_rows(Type.Q4_K, 13, 256))
    for tokens in (2, 5, 31):
        x = torch.ones(tokens, 256)
        x[-1] = torch.nan
        found = llvm_kernels.matmul(x, packed, FORMATS[Type.Q4_K])
        assert found[:-1].isfinite().all() and found[-1].isnan().all()


@pytest.mark.parametrize("unit", [AVX2, AVX512, NEON], ids=lambda unit: unit.name)
def test_few_lanes_are_spent_on_padding(unit):
    for tokens in range(3, 300):
        assert tiling_for(unit, tokens).padded(tokens) <= 1.1 * (tokens + 3)


def innermost_loop(text, name):
    body = re.search(rf"^_?{name}:(.*?)\bretq?\b", text, re.S | re.M)[1]
    blocks = re.split(r"^\.?LBB\w+:|^\s+(?:j[a-z]+|b\.\w+)\s", body, flags=re.M)
    return max(blocks, key=lambda block: len(re.findall("fmadd|fmla", block)))


@each_processor
def test_a_tile_fills_the_registers_and_stays_in_them(processor):
    unit = processor.unit
    assert unit is PROCESSORS[processor]
    register = {AVX2: r"vfmadd.*%ymm", AVX512: r"vfmadd.*%zmm", NEON: r"fmla.*\.4s"}[unit]
    for tokens in {4, unit.lanes}:
        text = assembly(matmul_drivers(Tiling(unit, tokens)), processor)
        assert not re.search("memset|memcpy|bzero|chkstk", text)
        for vectors in range(1, unit.vectors + 1):
            loop = innermost_loop(text, f"tiles{vectors}")
            assert len(re.findall(register, loop)) in (unit.sums, 4 * unit.sums)
            assert not re.search(r"%rsp|%rbp\)|\bsp\b", loop)


@each_processor
def test_a_table_of_16_is_one_instruction(processor):
    text = assembly(format_module(FORMATS[Type.IQ4_NL], processor.unit), processor)
    assert re.search("pshufb|tbl", text) and not re.search("umov|pextrb|pinsrb", text)


def test_an_old_processor_is_refused():
    with pytest.raises(RuntimeError, match="neither AVX2 nor NEON"):
        _ = Processor("x86_64-pc-windows-msvc", "sandybridge", "+avx,-avx2").unit


@pytest.mark.parametrize("has_matrix_unit", [False, True])
def test_torch_takes_over_by_the_shapes_and_the_processor_alone(has_matrix_unit, monkeypatch):
    monkeypatch.setattr(handover, "_HAS_MATRIX_UNIT", has_matrix_unit)
    monkeypatch.delenv(handover.CHOICE, raising=False)
    large = handover.FEWEST_WEIGHTS
    assert handover.is_for_torch(32, large) == has_matrix_unit
    for choice in ("llvm", "torch"):
        monkeypatch.setenv(handover.CHOICE, choice)
        assert handover.is_for_torch(32, large) == (choice == "torch")
        assert not handover.is_for_torch(31, large) and not handover.is_for_torch(32, large - 1)
