"""A `Reader` that turns a block format into LLVM vector instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partialmethod

import torch
from gguf import GGMLQuantizationType as Type
from llvmlite import ir

from .. import codebooks
from ..formats import Format
from ..formats.reader import Codebook
from .llvm_builder import F32, I8, I16, I32, I64, PTR, address, constant, intrinsic, load, shuffle
from .llvm_processors import VectorUnit

Picks = tuple[int, ...]


class LlvmVector:
    """A vector not yet computed: `emit(picks)` writes the code for just those entries."""

    def __init__(
        self, b: ir.IRBuilder, kind: ir.Type, count: int, emit: Callable[[Picks], ir.Value]
    ) -> None:
        self.b, self.kind, self.count, self.emit = b, kind, count, cache(emit)

    def __getitem__(self, key: tuple[object, slice]) -> LlvmVector:
        kept = range(self.count)[key[1]]
        return self.moved(len(kept), kept.__getitem__)

    def run(self, first: int, count: int) -> ir.Value:
        return self.emit(tuple(range(first, first + count)))

    def moved(self, count: int, source: Callable[[int], int]) -> LlvmVector:
        return LlvmVector(
            self.b, self.kind, count, lambda picks: self.emit(tuple(map(source, picks)))
        )

    def converted(self, kind: ir.Type, instruction: str) -> LlvmVector:
        if kind == self.kind:
            return self
        convert = getattr(self.b, instruction)
        return LlvmVector(
            self.b, kind, self.count, lambda p: convert(self.emit(p), ir.VectorType(kind, len(p)))
        )

    def _combine(self, instruction: str, other: LlvmVector | float) -> LlvmVector:
        combine = getattr(self.b, "f" + instruction if self.kind == F32 else instruction)
        if isinstance(other, LlvmVector):
            right = other
        else:
            right = LlvmVector(
                self.b, self.kind, self.count, lambda p: constant(self.kind, [other] * len(p))
            )
        left = self.moved(right.count, lambda _: 0) if self.count == 1 else self
        return LlvmVector(
            self.b, self.kind, right.count, lambda p: combine(left.emit(p), right.emit(p))
        )

    __add__ = partialmethod(_combine, "add")
    __sub__ = partialmethod(_combine, "sub")
    __mul__ = partialmethod(_combine, "mul")
    __and__ = partialmethod(_combine, "and_")
    __or__ = partialmethod(_combine, "or_")
    __lshift__ = partialmethod(_combine, "shl")
    __rshift__ = partialmethod(_combine, "lshr")

    def __neg__(self) -> LlvmVector:
        return self * -1.0


class _LlvmReader:
    """A `Reader` of the block at one address."""

    def __init__(self, b: ir.IRBuilder, start: ir.Value, unit: VectorUnit) -> None:
        self.b, self.start, self.unit = b, start, unit

    def _memory(self, at: int, count: int, kind: ir.IntType) -> LlvmVector:
        def emit(picks: Picks) -> ir.Value:
            first = min(picks)
            pointer = address(self.b, self.start, at + first * kind.width // 8, I8)
            run = load(self.b, pointer, kind, max(picks) - first + 1)
            return shuffle(self.b, run, [pick - first for pick in picks])

        return LlvmVector(self.b, kind, count, emit)

    def bytes(self, at: int, count: int) -> LlvmVector:
        return self._memory(at, count, I8)

    def ints(self, at: int, count: int, size: int) -> LlvmVector:
        return self.to_int32(self._memory(at, count, ir.IntType(8 * size)))

    def half(self, at: int) -> LlvmVector:
        return self.as_half(self.ints(at, 1, 2))

    def fields(self, x: LlvmVector, width: int, shifts: Sequence[int], span: int) -> LlvmVector:
        count, run = x.count * len(shifts), span * len(shifts)
        b, sources = self.b, x.moved(count, lambda i: i // run * span + i % span)

        def shifted(picks: Picks) -> ir.Value:
            values, by = sources.emit(picks), [shifts[i % run // span] for i in picks]
            # x86 cannot shift bytes by different counts. In words it can, and the mask then removes
            # what crosses from a neighbour.
            if x.kind == I8 and len(set(by)) > 1 and by == [n for n in by[::4] for _ in range(4)]:
                words = b.bitcast(values, ir.VectorType(I32, len(by) // 4))
                return b.bitcast(b.lshr(words, constant(I32, by[::4])), values.type)
            return b.lshr(values, constant(x.kind, by))

        return LlvmVector(b, x.kind, count, shifted) & (1 << width) - 1

    def lookup(self, codebook: Codebook, index: LlvmVector) -> LlvmVector:
        b, rows = self.b, codebooks.on_device(codebook, torch.device("cpu"))
        kind, row = F32 if rows.is_floating_point() else I8, rows.shape[1]

        def in_register(picks: Picks) -> ir.Value:  # There are 16, 32 or 64.
            if (count := len(picks)) > 16:
                halves = in_register(picks[: count // 2]), in_register(picks[count // 2 :])
                return b.shuffle_vector(*halves, constant(I32, range(count)))
            entries = constant(I8, rows.flatten().tolist())
            return intrinsic(b, self.unit.byte_lookup, entries.type, entries, index.emit(picks))

        def from_memory(picks: Picks) -> ir.Value:
            whole_row, found = ir.IntType(8 * rows[0].nbytes), []
            for pick in picks[::row]:
                key = b.zext(b.extract_element(index.emit((pick // row,)), I32(0)), I64)
                pointer = address(b, b.inttoptr(I64(rows.data_ptr()), PTR), key, whole_row)
                found.append(b.load(pointer, typ=whole_row, align=1))
            return b.bitcast(self._vector(found), ir.VectorType(kind, len(picks)))

        return LlvmVector(
            b, kind, index.count * row, in_register if len(rows) == 16 else from_memory
        )

    def _vector(self, values: list[ir.Value]) -> ir.Value:
        vector = ir.VectorType(values[0].type, len(values))(ir.Undefined)
        for i, value in enumerate(values):
            vector = self.b.insert_element(vector, value, I32(i))
        return vector

    def join(self, *parts: LlvmVector) -> LlvmVector:
        def emit(picks: Picks) -> ir.Value:
            joined, start = ir.VectorType(parts[0].kind, len(picks))(ir.Undefined), 0
            for part in parts:
                inside = [start <= pick < start + part.count for pick in picks]
                if any(inside):
                    values = part.emit(tuple((pick - start) % part.count for pick in picks))
                    joined = self.b.select(constant(ir.IntType(1), inside), values, joined)
                start += part.count
            return joined

        return LlvmVector(self.b, parts[0].kind, sum(part.count for part in parts), emit)

    def to_int32(self, x: LlvmVector) -> LlvmVector:
        return x.converted(I32, "zext")

    def to_float(self, x: LlvmVector) -> LlvmVector:
        return x.converted(F32, "sitofp")

    def as_half(self, x: LlvmVector) -> LlvmVector:
        halves = x.converted(I16, "trunc").converted(ir.HalfType(), "bitcast")
        return halves.converted(F32, "fpext")


def block_size(fmt: Format) -> int:
    """Return the weights per turn of a kernel's loop."""
    return fmt.size if fmt.read else 32


def read_block(
    b: ir.IRBuilder, fmt: Format, start: ir.Value, unit: VectorUnit
) -> tuple[LlvmVector, LlvmVector | None, LlvmVector | None]:
    """Read the `q`, scales and offsets of the block at `start`. A float type has only values."""
    reader = _LlvmReader(b, start, unit)
    if fmt.read:
        return fmt.read(reader)
    bits = reader.ints(0, block_size(fmt), 2)
    if fmt.qtype == Type.F16:
        return reader.as_half(bits), None, None
    return (bits << 16).converted(F32, "bitcast"), None, None
