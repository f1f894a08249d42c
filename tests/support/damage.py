"""Files that must be refused, with the words that each refusal must have."""

import struct

from safetensors.torch import save
from torch import ones

from .originals import FIXTURES

WHOLE = (FIXTURES / "t5-v1.0.gguf").read_bytes()


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def tensor(name="a", sizes=(8,), qtype=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, qtype, offset)


def raw(keys=(), tensors=(), data=256, version=3, counts=None):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data)


def array(kind, count):
    return struct.pack("<IQ", kind, count)


DAMAGED = {
    "empty": (b"", "is empty"),
    "web page": (b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>", "HTML web page"),
    "lfs": (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
        "Git LFS pointer",
    ),
    "safetensors": (save({"a": ones(2)}), "safetensors file"),
    "ggml": (b"tjgg\x03\0\0\0" + bytes(64), "old GGML"),
    "zip": (b"PK\x03\x04" + bytes(64), "not a GGUF file"),
    "version 1": (raw(version=1), "version 1"),
    "version 4": (raw(version=4), "version 4"),
    "big-endian": (b"GGUF\0\0\0\x03" + bytes(64), "big-endian"),
    "cut header": (WHOLE[:700], r"cut short in its header: expected at least \d+ bytes, found 700"),
    "cut weights": (
        WHOLE[:-5000],
        f"cut short in its weights: expected {len(WHOLE)} bytes, found {len(WHOLE) - 5000}",
    ),
    "duplicate tensor": (raw(tensors=[tensor(), tensor(offset=32)]), "name a is a duplicate"),
    "duplicate key": (raw([key("k", 0, b"\1")] * 2), "key k is a duplicate"),
    "overlap": (raw(tensors=[tensor(sizes=(16,)), tensor("b", offset=32)]), "a and b overlap"),
    "out of range": (raw(tensors=[tensor(), tensor("b", offset=1 << 60)]), "b is out of range"),
    "unaligned": (raw(tensors=[tensor(offset=4)]), "not aligned"),
    "no alignment": (raw([key("general.alignment", 4, bytes(4))]), "alignment is 0"),
    "partial block": (
        raw(tensors=[tensor(sizes=(48, 2), qtype=8)]),
        "rows of 48.*not whole Q8_0 blocks",
    ),
    "unknown quant": (
        raw(tensors=[tensor("blk.0.x", qtype=97)]),
        "blk.0.x has the unknown quant type 97",
    ),
    "unknown value": (raw([key("k", 44, b"")]), "unknown value type 44"),
    "many tensors": (raw(counts=(1 << 60, 0)), "number of tensors.*limit"),
    "many keys": (raw(counts=(0, 1 << 60)), "number of keys.*limit"),
    "long key": (raw([struct.pack("<Q", 1 << 40)]), "key's length.*limit"),
    "long string": (raw([key("k", 8, struct.pack("<Q", 1 << 40))]), "string length of k.*limit"),
    "long item": (
        raw([key("k", 9, array(8, 1) + struct.pack("<Q", 1 << 63))]),
        "string's length.*limit",
    ),
    "long array": (raw([key("k", 9, array(4, 1 << 40))]), "array length of k.*limit"),
    "many strings": (raw([key("k", 9, array(8, 1 << 25))]), "number of strings.*limit"),
    "many arrays": (raw([key("k", 9, array(9, 1 << 25))]), "nested arrays.*limit"),
    "deep array": (raw([key("k", 9, array(9, 1) * 500)]), "nesting of k.*limit"),
    "large header": (raw([key("k", 9, array(12, 1 << 26))]), "header's size.*limit"),
    "many axes": (raw(tensors=[tensor(sizes=(1,) * 9)]), "dimensions.*limit"),
    "huge axes": (raw(tensors=[tensor(sizes=(0, 1 << 63))]), "number of weights.*limit"),
    "many parts": (raw([key("split.count", 4, b"\xff" * 4)]), "number of parts.*limit"),
}
