"""Holes and impossible scales are found, and the zeros of real models are left alone."""

import hashlib
import random
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from lazygguf.container import TensorInfo, read_gguf
from lazygguf.damage import scan, zeros
from lazygguf.damage.scales import judge_values
from lazygguf.damage.verify import verify
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader, gguf_sd_loader
from lazygguf.quant.formats import FORMATS
from lazygguf.quant.samples import random_rows
from lazygguf.quant.tensor import is_quantized, pack_floats
from lazygguf.weights.read import check_plain_tensors, map_tensors
from support import marks
from support.files import Model
from support.ggml import reference_values
from support.holes import overwrite, put_nan, zero_tail
from support.logs import warnings_in
from support.originals import FIXTURES
from support.sparse import write_sparse

MIB = 1 << 20
TABLE = "token_embd.weight"


def model(qtype=Type.F16):
    """A table and four layers. A row is 2 KiB in F16, so a hole can begin and end with rows."""
    rows = {TABLE: 6000, **{f"blk.{n}.up.weight": 2500 for n in range(4)}}
    tensors = {}
    for seed, (name, count) in enumerate(rows.items()):
        data = random_rows(qtype, count, 1024, seed)
        tensors[name] = data.view(np.float16) if qtype == Type.F16 else (data, qtype)
        tensors[name.replace("weight", "bias")] = np.zeros(count, np.float32)
    types = [int(TokenType.CONTROL)] * 1000 + [int(TokenType.NORMAL)] * 4400
    return Model("test", {"tokenizer.ggml.token_type": types}, tensors)


def load_and_use(path):
    weights = {name: pack_floats(w) for name, w in map_tensors(read_gguf(path)).items()}
    check_plain_tensors(weights)
    torch.nn.functional.embedding(torch.tensor([1]), weights.pop(TABLE))
    for weight in filter(is_quantized, weights.values()):
        torch.nn.functional.linear(torch.ones(1, weight.shape[1]), weight)


def messages(path, caplog):
    caplog.clear()
    try:
        load_and_use(path)
    except GGUFError as refusal:
        return [f"refused: {refusal}"]
    return warnings_in(caplog)


def findings(path):
    return verify(read_gguf(path), str(path), lambda count: None).findings


@pytest.mark.parametrize("qtype", [Type.F16, Type.Q8_0, Type.Q4_K], ids=lambda qtype: qtype.name)
def test_a_hole_of_4_mib_anywhere_gives_a_message(qtype, tmp_path, caplog):
    whole, rng = model(qtype).write(tmp_path / "whole.gguf"), random.Random(0)
    starts = [info.offset for info in read_gguf(whole).tensors.values()]
    last = whole.stat().st_size - 4 * MIB
    places = [rng.randrange(starts[0], last) for _ in range(10)]
    places += [at + -at % 4096 for at in places[:5]] + [at for at in starts if at < last]
    assert messages(whole, caplog) == []
    refusals = 0
    for at in places:
        path = overwrite(shutil.copy(whole, tmp_path / "m.gguf"), at, bytes(4 * MIB))
        (message,) = messages(path, caplog)
        assert "m.gguf: the file" in message and "all zeros" in message
        refusals += message.startswith("refused")
    # One that happens to begin and end with rows is only a warning.
    assert refusals >= 12


def test_windows_finds_the_same_with_no_map_of_its_own(tmp_path, monkeypatch):
    whole = model(Type.Q8_0).write(tmp_path / "whole.gguf")
    path = put_nan(shutil.copy(whole, tmp_path / "m.gguf"), "blk.3.up.weight")
    overwrite(path, read_gguf(path).tensors[TABLE].offset + 4 * MIB - 70_001, bytes(MIB))
    expected = findings(path)
    monkeypatch.setattr(scan, "sys", SimpleNamespace(platform="win32"), raising=False)
    monkeypatch.setattr(scan, "mmap", None)
    assert findings(path) == expected and len(expected) == 2 and findings(whole) == []


@pytest.mark.parametrize("share", [0.05, 0.1, 0.5, 0.7])
@pytest.mark.parametrize("name", ["t5", "t5-v1.0", "llama", "gemma3", "qwen3.5", "gpt-oss"])
def test_a_zero_tail_gives_a_message_at_load(name, share, tmp_path, caplog):
    path = zero_tail(shutil.copy(FIXTURES / f"{name}.gguf", tmp_path / "m.gguf"), share)
    try:
        gguf_clip_loader(path)
        (message,) = warnings_in(caplog)
    except GGUFError as refusal:
        message = str(refusal)
    assert re.search(r"m\.gguf: the file (is|may be) damaged or unfinished.*again", message)
    assert share < 0.7 or "is damaged" in message


def test_a_tail_that_begins_with_a_tensor_is_a_warning(tmp_path, caplog):
    edited = model()
    edited.tensors["blk.3.up.weight"][:] = 0
    (message,) = messages(edited.write(tmp_path / "m.gguf"), caplog)
    assert "m.gguf: the file may be damaged" in message and "blk.3.up.weight" in message


def test_a_hole_in_a_later_part_names_that_part(tmp_path):
    Model.fixture("llama").write(tmp_path / "m.gguf", split_max_tensors=12)
    first, second = sorted(tmp_path.iterdir())
    zero_tail(second, 0.3)
    with pytest.raises(GGUFError, match=r"m-00002-of-00002\.gguf: the file is damaged"):
        gguf_clip_loader(first)


REAL_ZEROS = {
    "a layer that was never trained": ("blk.1.up.weight", np.s_[:]),
    "pruned rows": ("blk.1.up.weight", np.s_[100:400]),
    "scattered dead rows": ("blk.1.up.weight", np.s_[::3]),
    "dead columns": ("blk.1.up.weight", np.s_[:, 256:]),
    "padding rows": (TABLE, np.s_[5400:]),
    "reserved tokens": (TABLE, np.s_[20:1000]),
}


@pytest.mark.parametrize(
    "qtype", marks.everyday([Type.F16, Type.Q8_0], [Type.F16], ids=lambda qtype: qtype.name)
)
@pytest.mark.parametrize("case", REAL_ZEROS)
def test_the_zeros_of_real_models_raise_no_alarm(case, qtype, tmp_path, caplog):
    (name, index), edited = REAL_ZEROS[case], model()
    edited.tensors[name][index] = 0
    path = edited.quantized(qtype, only=name).write(tmp_path / "m.gguf")
    assert messages(path, caplog) == [] and findings(path) == []


def test_a_weight_that_underflowed_is_not_refused(tmp_path, caplog):
    edited = model()
    edited.tensors["blk.1.up.weight"][:] = 0
    edited.tensors["blk.1.up.weight"][::1200, 500] = 1e-7
    found = messages(edited.write(tmp_path / "m.gguf"), caplog)
    assert found and all("may be damaged" in message for message in found)


def test_no_fixture_raises_an_alarm():
    paths = list(FIXTURES.rglob("*.gguf"))
    assert len(paths) > 25 and [path for path in paths if findings(path)] == []


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)
def test_a_block_is_impossible_exactly_if_its_values_are_not_finite(fmt):
    blocks = np.random.default_rng(0).integers(0, 256, (1500, fmt.nbytes), np.uint8)
    info = TensorInfo("a.weight", fmt.qtype, (fmt.size,), "m.gguf", 0, fmt.nbytes)
    with np.errstate(all="ignore"):
        expected = ~np.isfinite(reference_values(blocks, fmt.qtype)).all(axis=1)
    if fmt.qtype == Type.MXFP4:  # ggml reads the NaN exponent as a number, but refuses it too.
        expected = blocks[:, 0] == 255
    found = [(finding := judge_values(info, block)) and finding.is_certain for block in blocks]
    assert list(map(bool, found)) == expected.tolist()
    assert judge_values(info, random_rows(fmt.qtype, 64, 256).flatten()) is None


def test_4_kib_of_garbage_gives_a_message(tmp_path, caplog):
    whole, rng = model(Type.Q4_K).write(tmp_path / "whole.gguf"), random.Random(0)
    info = read_gguf(whole).tensors["blk.2.up.weight"]
    for _ in range(12):
        at = info.offset + rng.randrange(info.nbytes - 4096)
        path = overwrite(shutil.copy(whole, tmp_path / "m.gguf"), at, rng.randbytes(4096))
        assert "blk.2.up.weight has scales" in messages(path, caplog)[0]


def test_a_tensor_of_several_windows_is_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_WINDOW_BYTES", MIB)
    monkeypatch.setattr(scan, "_PIECE_BYTES", MIB // 4)
    path = model(Type.Q8_0).write(tmp_path / "m.gguf")
    assert findings(path) == []
    (finding,) = findings(put_nan(path, TABLE, block=6000 * 32 - 1))
    assert finding.text == f"{TABLE} has scales that are NaN or infinite"


def test_an_infinite_limit_is_no_damage_but_an_infinite_weight_is(tmp_path):
    values = np.float32([1, -np.inf])
    path = Model("test", {}, {"a.input_min": values, "a.weight": values}).write(tmp_path / "m.gguf")
    assert [finding.text for finding in findings(path)] == [
        "a.weight has values that are NaN or infinite"
    ]


def test_a_weight_is_read_at_its_first_use_and_refused_at_every_one(tmp_path):
    path = Model.fixture("llama").quantized().write(tmp_path / "m.gguf")
    weights = gguf_clip_loader(put_nan(path, "blk.1.attn_q.weight"))
    assert weights["model.layers.0.self_attn.q_proj.weight"].dequantize().isfinite().all()
    weight = weights["model.layers.1.self_attn.q_proj.weight"]
    uses = (weight.dequantize, weight.clone().dequantize, lambda: weight.to("meta"))
    for use in (*uses, lambda: torch.nn.functional.linear(torch.ones(1, 32), weight)):
        with pytest.raises(GGUFError, match=r"blk\.1\.attn_q\.weight has scales that are NaN"):
            use()


def test_any_file_can_still_be_looked_into(tmp_path, caplog):
    path = zero_tail(shutil.copy(FIXTURES / "llama.gguf", tmp_path / "m.gguf"), 0.7)
    assert TABLE in gguf_sd_loader(path)[0] and "m.gguf: the file is damaged" in caplog.text


def test_verify_prints_the_hash_and_each_fault_by_tensor(tmp_path, command):
    path = model(Type.Q8_0).write(tmp_path / "m.gguf")
    status, out, _ = command("verify", path)
    assert status == 0 and hashlib.sha256(path.read_bytes()).hexdigest() in out
    at = read_gguf(path).tensors["blk.0.up.weight"].offset + 5000
    put_nan(overwrite(path, at, b"\1" + bytes(2 * MIB) + b"\1"), TABLE, block=100_000)
    status, out, _ = command("verify", path)
    assert status == 1 and out.splitlines()[1:4] == [
        f"SHA-256:    {hashlib.sha256(path.read_bytes()).hexdigest()}",
        "Damaged:    token_embd.weight has scales that are NaN or infinite",
        f"Damaged:    2,097,152 bytes from byte {at + 1:,} on are all zeros, in blk.0.up.weight",
    ]


def test_verify_reads_every_part_and_reports_its_progress(tmp_path, command):
    Model.fixture("llama").write(tmp_path / "m.gguf", split_max_tensors=12)
    paths, counts = sorted(tmp_path.iterdir()), []
    status, out, _ = command("verify", paths[1])
    assert status == 0 and all(hashlib.sha256(p.read_bytes()).hexdigest() in out for p in paths)
    verify(read_gguf(paths[0]), str(paths[0]), counts.append)
    assert len(counts) > 1 and sum(counts) == paths[0].stat().st_size


def test_encode_refuses_an_output_that_is_not_finite(tmp_path, command):
    edited = Model.fixture("llama")
    edited.tensors["output_norm.weight"][:] = 3e38
    path, out = edited.write(tmp_path / "m.gguf"), tmp_path / "out.safetensors"
    status, _, said = command("encode", path, "a cat", "-o", out)
    assert status == 1 and "m.gguf: the text encoder gave values that are NaN" in said
    assert not out.exists()


@pytest.mark.parametrize("qtype", [Type.F16, Type.Q8_0], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("blk.1.up.weight", np.s_[:500]),
        ("blk.1.up.weight", np.s_[:500, :600]),
        ("blk.1.up.weight", np.s_[2000:, 300:]),
        ("blk.1.up.weight", np.s_[1100:1400, 256:768]),
        ("blk.3.up.weight", np.s_[:500, :768]),
    ],
)
def test_a_weight_that_was_widened_with_zeros_is_sound(name, kept, qtype, tmp_path, caplog):
    edited = model()
    values = edited.tensors[name][kept].copy()
    edited.tensors[name][:] = 0
    edited.tensors[name][kept] = values
    path = edited.quantized(qtype, only=name).write(tmp_path / "m.gguf")
    assert messages(path, caplog) == [] and findings(path) == []


def test_a_hole_in_a_widened_weight_is_still_found(tmp_path, caplog):
    edited = model()
    edited.tensors["blk.1.up.weight"][:, 768:] = 0
    edited.tensors["blk.1.up.weight"].reshape(-1)[500 * 1024 + 300 :] = 0
    (message,) = messages(edited.write(tmp_path / "m.gguf"), caplog)
    assert message.startswith("refused")


@pytest.mark.parametrize("read", [gguf_sd_loader, findings], ids=["gguf_sd_loader", "verify"])
def test_zeros_are_counted_only_until_the_verdict_is_certain(read, tmp_path, monkeypatch, caplog):
    for module in (scan, zeros):
        monkeypatch.setattr(module, "IMPOSSIBLE_RUN", MIB)
    tensors = {f"{number}.weight": ((512, 512), Type.F16) for number in range(100)}
    path, counts = write_sparse(tmp_path / "m.gguf", "test", tensors), []
    for name in ("read", "window"):
        original = getattr(scan._FileBytes, name)
        counting = lambda self, at, count, f=original: counts.append(count) or f(self, at, count)  # noqa: E731
        monkeypatch.setattr(scan._FileBytes, name, counting)
    found = read(path)
    (text,) = warnings_in(caplog) or [finding.text for finding in found]
    assert "at least 1,048,576 bytes" in text and sum(counts) < 2 * MIB
