"""The CPU's integer kernels, against gguf-py's weights and NumPy's rounding.

An instruction that this processor lacks is written out in plain LLVM, so every unit's layout runs.
"""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

pytest.importorskip("llvmlite")

from llvmlite import ir

from lazygguf.quant.backends import torch_ops
from lazygguf.quant.backends.llvm_builder import I8, I32, shuffle
from lazygguf.quant.backends.llvm_processors import Processor, host
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.int8 import instructions, rows, tiles
from lazygguf.quant.int8.cpu import DOT_TOKENS, CpuProduct
from lazygguf.quant.int8.instructions import (
    AVX512_VNNI,
    AVX_VNNI,
    NEON_DOT,
    PLAIN_AVX2,
    Instruction,
    IntegerSum,
    unit_of,
)
from lazygguf.quant.int8.interface import Unavailable
from lazygguf.quant.int8.layout import FOLDED_RUN, own_layout, quant_range, tile_layout
from lazygguf.quant.samples import random_rows
from support import marks
from support.assembly import WIDE, X86, assembly
from support.files import error
from support.ggml import reference_values

QUANTS = [qtype for qtype, fmt in FORMATS.items() if fmt.read]
NEEDS = {
    AVX512_VNNI: ["+avx512vnni"],
    AVX_VNNI: ["+avxvnni", "+avx512vnni"],
    PLAIN_AVX2: ["+avx2"],
    NEON_DOT: ["+dotprod"],
}


def in_plain_llvm(self, q, x):
    b, wide = self.b, ir.VectorType(I32, q.type.count)
    assert q.type.element == I8
    widen = b.sext if self.unit.takes_signed(self.span) else b.zext
    products = b.mul(widen(q, wide), b.sext(x, wide))
    for first in range(4):
        self.total = b.add(self.total, shuffle(b, products, range(first, wide.count, 4)))


@functools.cache
def with_the_hosts_lookup(unit):
    return replace(unit, floats=replace(unit.floats, byte_lookup=host().unit.byte_lookup))


@pytest.fixture(params=list(NEEDS), ids=lambda unit: unit.name)
def unit(request, monkeypatch):
    if set(NEEDS[request.param]) & set(host().features.split(",")):
        return request.param
    monkeypatch.setattr(IntegerSum, "add_products", in_plain_llvm)
    return with_the_hosts_lookup(request.param)


def rounded(x, run):
    """As llama.cpp's Q8_0 rounds activations, but to even and with a scale in float32."""
    runs = x.numpy().reshape(len(x), -1, run)
    largest = np.abs(runs).max(axis=2, keepdims=True)
    values = np.rint(runs * (np.float32(127) / largest))
    return torch.from_numpy(values * largest.astype(np.float64) / 127).flatten(1)


def multiplied_weight(product, packed, exact):
    """Read back the weight that the tiles multiply by. A folded one is within a step of `exact`."""
    if product.layout.run != FOLDED_RUN:
        return exact
    found = product.linear(torch.eye(exact.shape[1]), packed, None).T.double()
    blocks, errors = (each.reshape(-1, 256).abs().amax(1) for each in (exact, found - exact))
    assert error(found, exact) < 0.01 and errors.max() < blocks.max() / 127
    return found


def assert_right(qtype, unit, all_tokens, rows, width):
    fmt, generator = FORMATS[qtype], torch.Generator().manual_seed(rows)
    product, packed = CpuProduct(fmt, unit), random_rows(qtype, rows, width, seed=rows)
    exact = torch.from_numpy(reference_values(packed, qtype)).double()
    packed, bias = torch.from_numpy(packed), torch.randn(rows, generator=generator)
    ways = {True: (own_layout(fmt, unit).run, exact)}
    ways[False] = (product.layout.run, multiplied_weight(product, packed, exact))
    for tokens in all_tokens:
        x, (run, weight) = (
            torch.randn(tokens, width, generator=generator),
            ways[tokens <= DOT_TOKENS],
        )
        found = product.linear(x, packed, bias if tokens % 2 else None)
        expected = rounded(x, run) @ weight.T + bias * (tokens % 2)
        assert found.shape == expected.shape and found.is_contiguous()
        assert (found - expected).abs().max() < 2e-5, (tokens, rows, width)


# Between them: offsets, a shift, runs of 16, whole bytes, a codebook and folding.
@pytest.mark.parametrize(
    "qtype", marks.everyday(QUANTS, [Type.Q4_K, Type.Q6_K, Type.IQ4_NL], ids=lambda q: q.name)
)
def test_every_format(qtype, unit):
    assert_right(qtype, unit, (1, DOT_TOKENS, 7, 70), 29, 768)
    assert CpuProduct(FORMATS[qtype], unit).is_right()


def test_every_length_of_the_last_group_and_job_of_tokens(unit):
    assert_right(Type.IQ4_NL, unit, [*range(1, 70), 255, 256, 257, 260, 530], 25, 288)


def test_every_length_of_the_last_strip_claim_and_step_of_columns(unit):
    for count in [*range(1, 51), 97, 1537, 3100]:
        assert_right(Type.IQ4_NL, unit, (2, 5, 32), count, 32 * (1 + count % 17))


@pytest.mark.parametrize("qtype", QUANTS, ids=lambda qtype: qtype.name)
def test_the_range_of_quants_holds_for_any_bytes(qtype):
    fmt = FORMATS[qtype]
    blocks = np.random.default_rng(1).integers(0, 256, (8192, fmt.nbytes), np.uint8)
    q = torch_ops.read_blocks(torch.from_numpy(blocks), fmt).q
    assert (q.min(), q.max()) == quant_range(fmt)


@pytest.mark.parametrize("tokens", [DOT_TOKENS, 21])
def test_awkward_tokens_spoil_no_other(tokens, unit):
    product, packed = CpuProduct(FORMATS[Type.Q4_K], unit), random_rows(Type.Q4_K, 13, 512)
    x = torch.randn(tokens, 512, generator=torch.Generator().manual_seed(0))
    plain = product.linear(x, torch.from_numpy(packed), None)

    def last_with(change):
        changed = torch.cat([x[:-1], change(x[-1:].clone())])
        found = product.linear(changed, torch.from_numpy(packed), None)
        assert torch.equal(found[:-1], plain[:-1])
        return found[-1]

    for value in (torch.nan, torch.inf, -torch.inf):
        spoiled = last_with(lambda last, value=value: last.index_fill(1, torch.tensor(300), value))
        assert not spoiled.isfinite().any()
    assert not last_with(torch.zeros_like).any()
    for factor in (2.0**-60, 2.0**100):
        assert torch.equal(last_with(lambda last, f=factor: last * f), plain[-1] * factor)


def test_neither_threads_nor_other_tokens_change_a_bit():
    product = CpuProduct(FORMATS[Type.Q4_K])
    packed = torch.from_numpy(random_rows(Type.Q4_K, 1000, 512))
    x = torch.randn(300, 512, generator=torch.Generator().manual_seed(0))
    expected, threads = product.linear(x, packed, None), torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        assert torch.equal(product.linear(x[250:], packed, None), expected[250:])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("qtype", [Type.Q5_0, Type.Q6_K, Type.Q8_0], ids=lambda q: q.name)
def test_the_check_finds_sums_that_saturate(qtype, monkeypatch):
    if "+avx2" not in host().features:
        pytest.skip("needs AVX2")
    turns = instructions._turns_in_16_bits
    monkeypatch.setattr(instructions, "_turns_in_16_bits", lambda span: turns(span) + 1)
    assert not CpuProduct(FORMATS[qtype], replace(PLAIN_AVX2)).is_right()


PROCESSORS = {
    Processor("x86_64-pc-windows-msvc", "alderlake", X86 + ",+avxvnni,-avx512f"): AVX_VNNI,
    Processor("x86_64-pc-windows-msvc", "znver3", X86): PLAIN_AVX2,
    Processor("x86_64-unknown-linux-gnu", "skylake-avx512", WIDE): PLAIN_AVX2,
    Processor("x86_64-pc-windows-msvc", "znver4", WIDE + ",+avx512vnni"): AVX512_VNNI,
    Processor("arm64-apple-darwin", "apple-m1", ""): NEON_DOT,
    Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod"): NEON_DOT,
}


@pytest.mark.parametrize(
    "processor", marks.everyday(PROCESSORS, list(PROCESSORS)[::4], marks.compilers, lambda p: p.cpu)
)
def test_each_processor_gets_its_instruction_and_needs_no_library(processor):
    unit, fmt = unit_of(processor), FORMATS[Type.Q4_K]
    assert unit is PROCESSORS[processor]
    layout, name = tile_layout(fmt, unit), unit.instruction.name.lower()
    of_rows = assembly(rows.format_module(fmt, unit), processor)
    of_tiles = assembly(tiles.tile_drivers(layout), processor)
    assert name in of_rows and not re.search("memset|memcpy|bzero|chkstk", of_rows + of_tiles)
    widest = re.search(rf"^_?tiles{unit.vectors}:(.*?)\bretq?\b", of_tiles, re.S | re.M)[1]
    assert widest.count(name) == unit.rows * unit.vectors * layout.run // 4
    if unit.instruction is not Instruction.VPMADDUBSW:
        products = widest[widest.index(name) : widest.rindex(name)]
        assert not re.search(r"[yz]mm.*%rsp|%rsp.*[yz]mm|\bq[0-9]+, .*\bsp\b", products)


@pytest.mark.parametrize(
    "processor",
    [
        Processor("x86_64-pc-windows-msvc", "sandybridge", "+avx,-avx2"),
        Processor("aarch64-unknown-linux-gnu", "cortex-a72", "+neon"),
    ],
    ids=lambda processor: processor.cpu,
)
def test_an_old_processor_is_told_what_it_lacks(processor):
    with pytest.raises(Unavailable, match=r"it needs .*NEON"):
        unit_of(processor)
