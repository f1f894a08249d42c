import gc
import os
import random
import re
import tracemalloc

import gguf
import numpy as np
import psutil
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from lazygguf.container import Strings, read_gguf
from lazygguf.dequant import is_quantized
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader, gguf_sd_loader
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from support.damage import DAMAGED, key, raw, tensor
from support.files import Model, assert_same
from support.ggml import BEYOND_GGUF_PY
from support.originals import FIXTURES

INTEGERS = [Value[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)]


def random_model(seed):
    rng = random.Random(seed)

    def value(kind):
        if kind == Value.STRING:
            return "".join(rng.choices("ab é猫\n", k=rng.randrange(1, 9)))
        return (
            rng.random() < 0.5
            if kind == Value.BOOL
            else rng.randrange(128) / (1 if kind in INTEGERS else 8)
        )

    model = Model("test")
    for number in range(rng.randrange(12)):
        kind = rng.choice([kind for kind in Value if kind != Value.ARRAY])
        values = [
            int(value(kind)) if kind in INTEGERS else value(kind)
            for _ in range(rng.randrange(1, 6))
        ]
        model.metadata[f"key.{number}"] = rng.choice(
            [(values[0], kind), (values, Value.ARRAY, kind)]
        )
    for number in range(rng.randrange(1, 6)):
        fmt, outer = (
            rng.choice([fmt for fmt in FORMATS.values() if fmt.qtype not in BEYOND_GGUF_PY]),
            [rng.randrange(1, 4) for _ in range(rng.randrange(4))],
        )
        data = random_rows(fmt.qtype, int(np.prod(outer)), fmt.size * rng.randrange(1, 3), seed)
        model.tensors[f"t.{number}"] = (data.reshape(*outer, -1), fmt.qtype)
    return model, rng.choice([None, 8, 64, 4096])


@pytest.mark.parametrize("seed", range(60))
def test_the_reader_agrees_with_gguf_py(seed, tmp_path):
    model, alignment = random_model(seed)
    path = model.write(tmp_path / "m.gguf", alignment)
    theirs, (weights, extra) = gguf.GGUFReader(path), gguf_sd_loader(path)
    assert extra["metadata"] == {
        k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")
    }
    assert [
        (t.name, t.qtype, t.shape, t.offset, t.nbytes) for t in read_gguf(path).tensors.values()
    ] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in theirs.tensors
    ]
    assert_same(weights, model.dense())


@pytest.mark.parametrize("seed", range(4))
def test_a_cut_anywhere_is_refused(seed, tmp_path):
    path = random_model(seed)[0].write(tmp_path / "m.gguf")
    tensors = gguf.GGUFReader(path).tensors
    edges = [
        (t.data_offset + n, t.data_offset + t.n_bytes + n) for t in tensors for n in (-1, 0, 1)
    ]
    cuts = {*range(1, tensors[0].data_offset), *(edge for pair in edges for edge in pair)}
    whole, end = path.read_bytes(), tensors[-1].data_offset + tensors[-1].n_bytes
    for cut in sorted(cut for cut in cuts if cut < end):
        (tmp_path / "cut.gguf").write_bytes(whole[:cut])
        with pytest.raises(GGUFError, match=f"cut short.*found {cut}\\."):
            read_gguf(tmp_path / "cut.gguf")


@pytest.mark.parametrize("case", DAMAGED)
def test_refused_in_its_own_words_and_before_allocating(case, tmp_path):
    data, message = DAMAGED[case]
    (tmp_path / "bad.gguf").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(GGUFError, match=rf"bad\.gguf: .*{message}") as refusal:
            gguf_clip_loader(tmp_path / "bad.gguf")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20 and refusal.value.remedy
    finally:
        tracemalloc.stop()


def test_a_type_that_gguf_lists_but_cannot_decode(tmp_path):
    (tmp_path / "m.gguf").write_bytes(
        raw(tensors=[tensor(sizes=(256,), qtype=Type.Q8_K)], data=320)
    )
    with pytest.raises(GGUFError, match=r"tensor a has the unsupported quant type 15 \(Q8_K\)"):
        gguf_sd_loader(tmp_path / "m.gguf")


def test_control_characters_are_spelled_out(tmp_path):
    (tmp_path / "m.gguf").write_bytes(raw([key("\x1b[2J\x9b\u202e", 44, b"")]))
    with pytest.raises(GGUFError, match=re.escape(r"\x1b[2J\x9b\u202e")):
        read_gguf(tmp_path / "m.gguf")


def test_a_vocabulary_is_decoded_only_when_it_is_read():
    tokens = gguf_sd_loader(FIXTURES / "llama.gguf")[1]["metadata"]["tokenizer.ggml.tokens"]
    assert isinstance(tokens, Strings) and len(tokens) == 416 and "raw" not in vars(tokens)
    assert tokens[0] == "<|begin_of_text|>"


@pytest.mark.parametrize("alignment", [1, 2, 8, 24, 65536])
def test_any_alignment(alignment, tmp_path):
    path = Model.fixture("gemma2").quantized().write(tmp_path / "aligned.gguf", alignment)
    assert_same(
        gguf_clip_loader(path),
        gguf_clip_loader(Model.fixture("gemma2").quantized().write(tmp_path / "m.gguf")),
    )


@pytest.mark.parametrize("kind", INTEGERS, ids=lambda kind: kind.name)
def test_any_integer_width_with_extra_keys_and_without_optional_ones(kind, tmp_path):
    model = Model.fixture("llama").without("general|rope|length|tokenizer|vocab")
    model.set(
        block_count=(2, kind), attention__head_count=(4, kind), attention__head_count_kv=(2, kind)
    )
    model.metadata["from.the.future"] = [[1, 2], [3]]
    assert_same(
        gguf_clip_loader(model.write(tmp_path / "m.gguf")),
        gguf_clip_loader(FIXTURES / "llama.gguf"),
    )


def test_version_2(tmp_path):
    data = (FIXTURES / "t5.gguf").read_bytes()
    (tmp_path / "m.gguf").write_bytes(data[:4] + b"\2" + data[5:])
    assert_same(gguf_clip_loader(tmp_path / "m.gguf"), gguf_clip_loader(FIXTURES / "t5.gguf"))


def split(folder, name="gemma2", per_part=12):
    Model.fixture(name).write(folder / "m.gguf", split_max_tensors=per_part)
    return sorted(folder.glob("m-*.gguf"))


def test_any_part_loads_the_whole_model(tmp_path):
    parts = split(tmp_path)
    assert len(parts) == 3
    for part in parts:
        assert_same(gguf_clip_loader(part), gguf_clip_loader(FIXTURES / "gemma2.gguf"))


def test_a_missing_part_is_named(tmp_path):
    parts = split(tmp_path)
    parts[1].unlink()
    with pytest.raises(GGUFError, match=r"the part m-00002-of-00003\.gguf is missing"):
        read_gguf(parts[0])


def test_a_renamed_part_says_how_to_name_it(tmp_path):
    with pytest.raises(GGUFError, match=r"one of 3 parts.*model-00001-of-00003"):
        read_gguf(split(tmp_path)[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("source", ["another model", "the wrong number"])
def test_parts_of_different_models(source, tmp_path):
    parts = split(tmp_path)
    other = split(tmp_path / "other", "qwen2")[1] if source == "another model" else parts[2]
    parts[1].write_bytes(other.read_bytes())
    with pytest.raises(GGUFError, match=r"m-00002-of-00003\.gguf is a part of a different model"):
        read_gguf(parts[0])


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_parts_are_looked_for_beside_a_link(tmp_path):
    for number, part in enumerate(split(tmp_path / "blobs")):
        (tmp_path / part.name).symlink_to(part.rename(part.with_name(f"sha256-{number}")))
    assert_same(
        gguf_clip_loader(tmp_path / "m-00001-of-00003.gguf"),
        gguf_clip_loader(FIXTURES / "gemma2.gguf"),
    )


def test_writes_never_reach_the_file_and_freeing_releases_it(tmp_path):
    path = Model.fixture("t5").quantized().write(tmp_path / "m.gguf")
    before, weights = path.read_bytes(), gguf_sd_loader(path)[0]
    weights["enc.output_norm.weight"].zero_()
    q, k = weights["enc.blk.0.attn_q.weight"], weights["enc.blk.0.attn_k.weight"]
    assert is_quantized(q) and not q.dequantize().equal(k.dequantize())
    assert q.copy_(k).dequantize().equal(k.dequantize())
    del weights, q, k
    gc.collect()
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    assert path.rename(tmp_path / "renamed.gguf").read_bytes() == before
