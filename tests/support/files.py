"""GGUF files for tests, read and written by gguf-py."""

import re
import zlib
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from fixtures.record import sizes
from lazygguf.dequant import dequantize_tensor
from lazygguf.quant.samples import random_rows

from .originals import FIXTURES, seeded


@dataclass
class Model:
    """A value in `metadata` may be `(value, type)`, and a tensor `(bytes, quant type)`."""

    architecture: str | None
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    @classmethod
    def fixture(cls, name):
        return cls.read(FIXTURES / f"{name}.gguf")

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        fields = {key: f for key, f in reader.fields.items() if not key.startswith("GGUF.")}
        architecture = fields.pop("general.architecture").contents()
        tensors = {t.name: gguf.dequantize(t.data, t.tensor_type).copy() for t in reader.tensors}
        return cls(
            architecture, {key: (f.contents(), *f.types) for key, f in fields.items()}, tensors
        )

    @classmethod
    def of(cls, weights, architecture=None):
        return cls(
            architecture, {}, {key: value.detach().numpy() for key, value in weights.items()}
        )

    def set(self, **values):
        """Keys under the architecture, with `__` for a dot."""
        self.metadata |= {
            f"{self.architecture}.{key.replace('__', '.')}": v for key, v in values.items()
        }
        return self

    def without(self, pattern):
        for table in (self.metadata, self.tensors):
            for key in [key for key in table if re.search(pattern, key)]:
                del table[key]
        return self

    def resized(self, shapes):
        """New random tensors. `shapes` maps a pattern to a function of the old shape."""
        for name, tensor in self.tensors.items():
            if change := next(
                (f for pattern, f in shapes.items() if re.search(pattern, name)), None
            ):
                self.tensors[name] = seeded(name, tuple(change(tensor.shape))).numpy()
        return self

    def with_blocks(self, count, like=lambda block: min(block, 1)):
        old, self.tensors = self.tensors, {n: t for n, t in self.tensors.items() if "blk." not in n}
        for block in range(count):
            for name, tensor in old.items():
                if f"blk.{like(block)}." in name:
                    new = name.replace(f"blk.{like(block)}.", f"blk.{block}.")
                    self.tensors[new] = seeded(new, tensor.shape).numpy()
        return self.set(block_count=count)

    def quantized(self, qtype=Type.Q8_0, only=""):
        """Random blocks stand in for the types that gguf-py cannot quantize."""
        for name, values in self.tensors.items():
            size = gguf.GGML_QUANT_SIZES[qtype][0]
            if (
                isinstance(values, tuple)
                or values.ndim < 2
                or values.shape[-1] % size
                or not re.search(only, name)
            ):
                continue
            try:
                data = gguf.quantize(values, qtype)
            except NotImplementedError:
                data = random_rows(
                    qtype, values[..., 0].size, values.shape[-1], zlib.crc32(name.encode())
                )
            self.tensors[name] = (data.reshape(*values.shape[:-1], -1), qtype)
        return self

    def dense(self):
        """The tensors as gguf-py decodes them."""
        return {
            name: torch.tensor(gguf.dequantize(*t) if isinstance(t, tuple) else t)
            for name, t in self.tensors.items()
        }

    def write(self, path, alignment=None, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture or "", **options)
        if self.architecture is None:
            writer.kv_data[0].clear()
        if alignment:
            writer.data_alignment = alignment
            writer.add_uint32("general.alignment", alignment)
        for key, value in self.metadata.items():
            if type(value) is int:
                value = (value, Value.UINT32)
            writer.add_key_value(
                key, *(value if isinstance(value, tuple) else (value, Value.get_type(value)))
            )
        for name, tensor in self.tensors.items():
            data, qtype = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=qtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def densified(weights):
    return {
        k: dequantize_tensor(w, torch.float32).clone() if w.is_floating_point() else w
        for k, w in weights.items()
    }


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    found, expected = densified(found), densified(expected)
    assert [key for key in expected if not torch.equal(found[key], expected[key])] == []


def error(found, expected):
    """Relative L2."""
    assert found.shape == expected.shape and expected.isfinite().all() and expected.norm() > 0
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def random_t5_base():
    """A server cannot be given a shrunken config, and this is the smallest that it knows."""
    model = Model.fixture("t5-v1.0").with_blocks(12).set(embedding_length=768)
    model.set(attention__head_count=12).resized(sizes(768, queries=768, keys=768, mlp=3072))
    return model.resized({"token_embd": lambda _: (32128, 768), "attn_rel_b": lambda _: (32, 12)})
