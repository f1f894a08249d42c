"""A `Reader` that turns a block format into the C statements of one GPU thread.

Each thread makes 16 weights, so at most 16 threads share a block, and they all run the same code.
An index is therefore a tuple here, with one number for each of those threads. Python does the
format's index arithmetic on these tuples, and only the results become C, as functions of the
thread's number `t`. What the threads have in common ends up as constants.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partialmethod
from typing import Literal, NamedTuple

from gguf import GGMLQuantizationType as Type

from ..formats import Format
from ..formats.reader import Codebook

WEIGHTS_PER_THREAD = 16

PerThread = tuple[int, ...]
ElementType = Literal["byte", "int", "float"]

# The C type that loads this many bytes in one instruction.
_LOADS = {1: "u8", 2: "u16", 4: "u32", 8: "Words2", 16: "Words4"}


def block_size(fmt: Format) -> tuple[int, int]:
    """Return the weights and bytes in a block. The 16-bit float types count 32 weights as one."""
    return (fmt.size, fmt.nbytes) if fmt.read else (32, 64)


def alignment(fmt: Format) -> int:
    """Return the widest load that is aligned in every block, if it is in the first."""
    return math.gcd(block_size(fmt)[1], 16)


class BitField(NamedTuple):
    """One entry of a vector: `width` bits of a C variable, from bit `shift` up."""

    variable: str
    shift: int = 0
    width: int = 32

    def __str__(self) -> str:
        if self.width == 32:
            return self.variable
        return f"({self.variable} >> {self.shift} & {(1 << self.width) - 1}u)"


class CVector:
    """A vector not yet computed: `at(index)` writes the code for just that entry."""

    def __init__(
        self, reader: CReader, kind: ElementType, count: int, at: Callable[[PerThread], BitField]
    ) -> None:
        self.reader, self.kind, self.count, self.at = reader, kind, count, at

    def __getitem__(self, key: tuple[object, slice]) -> CVector:
        kept = range(self.count)[key[1]]
        return self.moved(len(kept), kept.__getitem__)

    def moved(self, count: int, source: Callable[[int], int]) -> CVector:
        return CVector(self.reader, self.kind, count, lambda i: self.at(tuple(map(source, i))))

    def mapped(self, kind: ElementType, template: str) -> CVector:
        """Put each entry through a C expression, in which it stands for `{}`."""

        def at(index: PerThread) -> BitField:
            return self.reader.entry(kind, template.format(self.at(index)))

        return CVector(self.reader, kind, self.count, at)

    def _combine(self, operator: str, other: CVector | float) -> CVector:
        if not isinstance(other, CVector):
            literal = f"{float(other)}f" if self.kind == "float" else f"{other}u"
            return self.mapped(self.kind, f"{{}} {operator} {literal}")
        left = self.moved(other.count, lambda _: 0) if self.count == 1 else self

        def at(index: PerThread) -> BitField:
            return self.reader.entry(self.kind, f"{left.at(index)} {operator} {other.at(index)}")

        return CVector(self.reader, self.kind, other.count, at)

    __add__ = partialmethod(_combine, "+")
    __sub__ = partialmethod(_combine, "-")
    __mul__ = partialmethod(_combine, "*")
    __and__ = partialmethod(_combine, "&")
    __or__ = partialmethod(_combine, "|")
    __lshift__ = partialmethod(_combine, "<<")
    __rshift__ = partialmethod(_combine, ">>")

    def __neg__(self) -> CVector:
        return self.mapped(self.kind, "-{}")


def _is_one_of(threads: Sequence[int]) -> str:
    return f"({sum(1 << t for t in threads):#x}u >> t & 1u)"


def _function_of_thread(values: PerThread) -> str:
    """Return a C expression for `values[t]`. The values are not negative, and not all zero."""
    bits = [1 << n for n in range(len(values).bit_length() - 1)]
    if all(value == sum(values[bit] for bit in bits if t & bit) for t, value in enumerate(values)):
        # Each bit of `t` adds a fixed amount. Bits that scale alike are taken together.
        masks: dict[Fraction, int] = {}
        for bit in bits:
            ratio = Fraction(values[bit], bit)
            masks[ratio] = masks.get(ratio, 0) | bit
        return " + ".join(
            f"(t & {mask}u) / {ratio.denominator}u * {ratio.numerator}u"
            for ratio, mask in masks.items()
            if ratio
        )
    return " + ".join(
        f"{_is_one_of([t for t, value in enumerate(values) if value == wanted])} * {wanted}u"
        for wanted in sorted(set(values) - {0})
    )


class CReader:
    """A `Reader` of the block at `p`, which collects the statements and their codebooks."""

    def __init__(self, fmt: Format) -> None:
        self.alignment = alignment(fmt)
        self.statements: list[str] = []
        self.codebooks: set[Codebook] = set()
        self._variables: dict[tuple[str, str], str] = {}

    def variable(self, c_type: str, expression: str) -> str:
        """Return a variable that holds the expression. Asking again gives the same one."""
        if (c_type, expression) not in self._variables:
            name = self._variables[c_type, expression] = f"v{len(self._variables)}"
            self.statements.append(f"const {c_type} {name} = {expression};")
        return self._variables[c_type, expression]

    def entry(self, kind: ElementType, expression: str) -> BitField:
        variable = self.variable("float" if kind == "float" else "u32", expression)
        return BitField(variable, width=8 if kind == "byte" else 32)

    def _split(self, values: PerThread) -> tuple[str, int]:
        """Split the values into C for the part that differs between threads, and the rest."""
        least = min(values)
        if least == max(values):
            return "0u", least
        differences = tuple(value - least for value in values)
        return self.variable("u32", _function_of_thread(differences)), least

    def _load(self, space: str, base: str, aligned: int, offsets: PerThread, size: int) -> BitField:
        """Cut `size` bytes from the widest load that has them in one place for every thread.

        Neighbouring entries come from the same load, which is then made only once.
        """
        span = math.gcd(aligned, *(offset - offsets[0] for offset in offsets))
        if span < size:
            low = self._load(space, base, aligned, offsets, 2)
            high = self._load(space, base, aligned, tuple(offset + 2 for offset in offsets), 2)
            return self.entry("int", f"{low} | {high} << 16")
        varying, fixed = self._split(offsets)
        start, inside = fixed - fixed % span, fixed % span
        pointer = self.variable(f"{space} u8 *", f"{base} + {varying}")
        loaded = f"*(const {space} {_LOADS[span]} *)({pointer} + {start})"
        if span <= 4:
            return BitField(self.variable("u32", loaded), 8 * inside, 8 * size)
        words = self.variable(_LOADS[span], loaded)
        return BitField(f"{words}.word[{inside // 4}]", 8 * (inside % 4), 8 * size)

    def _memory(self, kind: ElementType, at: int, count: int, size: int) -> CVector:
        def load(index: PerThread) -> BitField:
            offsets = tuple(at + i * size for i in index)
            return self._load("GLOBAL", "p", self.alignment, offsets, size)

        return CVector(self, kind, count, load)

    def bytes(self, at: int, count: int) -> CVector:
        return self._memory("byte", at, count, 1)

    def ints(self, at: int, count: int, size: int) -> CVector:
        return self._memory("int", at, count, size)

    def half(self, at: int) -> CVector:
        return self.as_half(self.ints(at, 1, 2))

    def fields(self, x: CVector, width: int, shifts: Sequence[int], span: int) -> CVector:
        run = span * len(shifts)

        def at(index: PerThread) -> BitField:
            source = x.at(tuple(i // run * span + i % span for i in index))
            # The thread's own shift applies to the whole word, so one serves all of its bytes.
            varying, fixed = self._split(tuple(shifts[i % run // span] for i in index))
            word = self.variable("u32", f"{source.variable} >> {varying}")
            return BitField(word, source.shift + fixed, width)

        return CVector(self, x.kind, x.count * len(shifts), at)

    def lookup(self, codebook: Codebook, index: CVector) -> CVector:
        self.codebooks.add(codebook)
        rows = codebook.rows()
        length, size = rows.shape[1], rows.itemsize

        def at(places: PerThread) -> BitField:
            key = index.at(tuple(i // length for i in places))
            row = f"(const CONSTANT u8 *)codebook_{codebook.name} + {key} * {length * size}u"
            offsets = tuple(i % length * size for i in places)
            return self._load("CONSTANT", row, length * size, offsets, size)

        if rows.dtype.kind == "f":
            return CVector(self, "int", index.count * length, at).mapped("float", "as_float({})")
        return CVector(self, "byte", index.count * length, at)

    def join(self, *parts: CVector) -> CVector:
        def at(index: PerThread) -> BitField:
            joined, start = None, 0
            for part in parts:
                threads = [t for t, i in enumerate(index) if start <= i < start + part.count]
                if threads:
                    # The other threads read some entry of this part too, and then drop it.
                    entry = part.at(tuple((i - start) % part.count for i in index))
                    if joined is not None:
                        entry = self.entry(part.kind, f"{_is_one_of(threads)} ? {entry} : {joined}")
                    joined = entry
                start += part.count
            assert joined is not None
            return joined

        return CVector(self, parts[0].kind, sum(part.count for part in parts), at)

    def to_int32(self, x: CVector) -> CVector:
        return CVector(self, "int", x.count, x.at)

    def to_float(self, x: CVector) -> CVector:
        return x.mapped("float", "(float)(i8){}" if x.kind == "byte" else "(float)(int){}")

    def as_half(self, x: CVector) -> CVector:
        return x.mapped("float", "from_float16({})")


def _weights(reader: CReader, fmt: Format) -> CVector:
    size, _ = block_size(fmt)
    if fmt.qtype == Type.F16:
        return reader.as_half(reader.ints(0, size, 2))
    if fmt.read is None:
        return reader.ints(0, size, 2).mapped("float", "from_bfloat16({})")

    def for_each_weight(per_run: CVector) -> CVector:
        return per_run.moved(size, lambda i: i * per_run.count // size)

    q, scale, offset = fmt.read(reader)
    scaled = reader.to_float(q) * for_each_weight(scale)
    return scaled if offset is None else scaled + for_each_weight(offset)


def dequantize_block(fmt: Format, run: int) -> CReader:
    """Collect the statements by which thread `t` fills `w[16]` from the block at `p`.

    Two neighbouring threads share 32 weights, and take turns in runs of `run`.
    """
    reader = CReader(fmt)
    weights = _weights(reader, fmt)
    threads = range(weights.count // WEIGHTS_PER_THREAD)
    for i in range(WEIGHTS_PER_THREAD):
        turn, place = divmod(i, run)
        index = tuple(t // 2 * 32 + (2 * turn + t % 2) * run + place for t in threads)
        value = weights.at(index)
        reader.statements.append(f"w[{i}] = {value};")
    return reader
