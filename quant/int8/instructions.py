"""Each processor's way to multiply bytes: four pairs of them add to each 32-bit lane of a sum."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from llvmlite import ir

from ..backends.llvm_builder import I16, constant, intrinsic
from ..backends.llvm_processors import AVX2, AVX512, NEON, Processor, VectorUnit
from .interface import Unavailable

# Activations are rounded to this magnitude at most. Without -128, they can be negated.
LARGEST = 127
_LARGEST_INT16 = 32767


class Instruction(enum.Enum):
    # Unsigned bytes by signed ones.
    VPDPBUSD = enum.auto()
    # The same, but pairs of products add to 16-bit lanes, where they saturate.
    VPMADDUBSW = enum.auto()
    # Signed bytes by signed ones.
    SDOT = enum.auto()


@dataclass(frozen=True, eq=False)
class IntegerUnit:
    """An instruction on some vector registers, and its tile: `rows` by `vectors` of tokens."""

    name: str
    floats: VectorUnit
    instruction: Instruction
    rows: int
    vectors: int

    @property
    def lanes(self) -> int:
        return self.floats.lanes

    def takes_signed(self, span: int) -> bool:
        """Say whether quants that span so many values stay signed, or are shifted to start at 0."""
        if self.instruction is Instruction.VPMADDUBSW:
            return not _turns_in_16_bits(span)
        return self.instruction is Instruction.SDOT


AVX512_VNNI = IntegerUnit("AVX-512 VNNI", AVX512, Instruction.VPDPBUSD, rows=6, vectors=4)
AVX_VNNI = IntegerUnit("AVX-VNNI", AVX2, Instruction.VPDPBUSD, rows=6, vectors=2)
PLAIN_AVX2 = IntegerUnit("AVX2", AVX2, Instruction.VPMADDUBSW, rows=4, vectors=2)
NEON_DOT = IntegerUnit("NEON dot product", NEON, Instruction.SDOT, rows=4, vectors=4)


def unit_of(processor: Processor) -> IntegerUnit:
    features = set(processor.features.split(","))
    try:
        floats = processor.unit
    except RuntimeError:
        raise Unavailable("it needs a processor with AVX2 or NEON") from None
    if floats is NEON:
        # LLVM lists no features on macOS, where every Arm processor has this one.
        if "+dotprod" in features or "apple" in processor.triple:
            return NEON_DOT
        raise Unavailable("it needs an Arm processor with NEON's dot product")
    if floats is AVX512 and "+avx512vnni" in features:
        return AVX512_VNNI
    return AVX_VNNI if "+avxvnni" in features else PLAIN_AVX2


def _turns_in_16_bits(span: int) -> int:
    """Count the pairs of products that 16 bits can sum, with quants from 0 to `span`."""
    return _LARGEST_INT16 // (2 * span * LARGEST)


class IntegerSum:
    """Sums of products of quants and activations, four to a lane. They are exact."""

    def __init__(self, b: ir.IRBuilder, unit: IntegerUnit, span: int, start: ir.Value) -> None:
        self.b, self.unit, self.span, self.total = b, unit, span, start
        # What vpmaddubsw has summed in 16 bits so far, and of how many vectors.
        self.pairs: ir.Value | None = None
        self.turns = 0

    def add_products(self, q: ir.Value, x: ir.Value) -> None:
        """Add the products of two vectors of bytes. `q` is signed if the unit takes it so."""
        b, kind = self.b, self.total.type
        if self.unit.instruction is Instruction.VPMADDUBSW:
            return self._add_pairs(q, x)
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        if self.unit.instruction is Instruction.VPDPBUSD:
            # LLVM 22 wants bytes here, and converts this older form as it reads it.
            name = f"llvm.x86.avx512.vpdpbusd.{32 * kind.count}"
            q, x = b.bitcast(q, kind), b.bitcast(x, kind)
        self.total = self._pinned(intrinsic(b, name, kind, self.total, q, x))

    def _pinned(self, vector: ir.Value) -> ir.Value:
        """Have a vector in a register by now. LLVM would put the work off, and spill its inputs."""
        register = "w" if self.unit.floats is NEON else "v"
        signature = ir.FunctionType(vector.type, [vector.type])
        return self.b.asm(signature, "", f"={register},0", [vector], side_effect=True)

    def _add_pairs(self, q: ir.Value, x: ir.Value) -> None:
        b, words = self.b, ir.VectorType(I16, 2 * self.total.type.count)
        if self.unit.takes_signed(self.span):
            # A pair of products of magnitudes up to 128 and 127 just fits.
            x = intrinsic(b, "llvm.x86.avx2.psign.b", x.type, x, q)
            q = intrinsic(b, "llvm.abs.v32i8", q.type, q, ir.IntType(1)(0))
        pairs = intrinsic(b, "llvm.x86.avx2.pmadd.ub.sw", words, q, x)
        self.pairs = self._pinned(pairs if self.pairs is None else b.add(self.pairs, pairs))
        self.turns += 1
        if self.turns >= _turns_in_16_bits(self.span):
            self._widen()

    def _widen(self) -> None:
        if self.pairs is not None:
            b, ones = self.b, constant(I16, [1] * 2 * self.total.type.count)
            wide = intrinsic(b, "llvm.x86.avx2.pmadd.wd", self.total.type, self.pairs, ones)
            self.total = self._pinned(b.add(self.total, wide))
            self.pairs, self.turns = None, 0

    def value(self) -> ir.Value:
        self._widen()
        return self.total
