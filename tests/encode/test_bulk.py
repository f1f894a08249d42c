"""`encode --output-dir`: its values, going on after a stop, and what it refuses."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from lazygguf.encode import bulk, encoder
from support import marks, pack
from support.files import Model, error
from support.folders import captions, contents, encodings_in, index_of, shards_in
from support.logs import warnings_in
from support.originals import FIXTURES, body_of, original_model

GEMMA, QWEN, T5 = (FIXTURES / f"{name}.gguf" for name in ("gemma2", "qwen3", "t5"))
PROMPTS = captions(40)


@pytest.fixture
def encode(command, tmp_path, monkeypatch):
    """With small shards, into tmp_path/out."""
    monkeypatch.setattr(bulk, "SHARD_PROMPTS", 8)

    def run(*options, prompts=PROMPTS, model=GEMMA, to="out"):
        (tmp_path / "prompts.txt").write_text("\n".join(prompts), "utf-8")
        files = ["-f", tmp_path / "prompts.txt", "--output-dir", tmp_path / to]
        return command("encode", model, *files, "--device", "cpu", *options)

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def failing_after(count, raised, monkeypatch, owner=encoder, name="hidden_states_of_batch"):
    calls, original = [], getattr(owner, name)

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == count + 1:
            raise raised
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)


FAMILIES = ["t5", "umt5", "pile-t5", "llama", "mistral", "qwen2.5-vl", "qwen3", "gemma2", "gemma3"]


@pytest.mark.parametrize("name", marks.everyday(FAMILIES, ["t5", "qwen3", "gemma3"]))
def test_batches_equal_transformers_on_one_prompt_at_a_time(name, encode, out, batches, tmp_path):
    prompts = [*PROMPTS[:6], "a", " ".join(PROMPTS[:3])]
    assert encode(prompts=prompts, model=FIXTURES / f"{name}.gguf")[0] == 0
    assert any(len(set(map(len, batch))) > 2 for batch in batches)
    original, found = original_model(name, tmp_path), encodings_in(out)
    body = body_of(original)
    assert list(found) == prompts
    for tensors in found.values():
        with torch.no_grad():
            expected = body(input_ids=tensors["input_ids"][None]).last_hidden_state[0]
        assert error(tensors["hidden_states"], expected) < 1e-5


def test_a_packed_model_gives_what_a_prompt_alone_gives(encode, encoded, out, tmp_path):
    model = Model.fixture("gemma2").quantized().write(tmp_path / "m.gguf")
    options = ["--layer", -2, "--chat"]
    assert encode(*options, model=model)[0] == 0
    found = encodings_in(out)
    for prompt in PROMPTS[::13]:
        alone = encoded(model, prompt, *options)
        assert torch.equal(found[prompt]["input_ids"], alone["input_ids.0"])
        assert error(found[prompt]["hidden_states"], alone["hidden_states.0"]) < 1e-5


def test_the_number_of_threads_changes_only_the_rounding(encode, tmp_path):
    before = torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            encode(to=str(threads), prompts=[f"{prompt} " * 12 for prompt in PROMPTS[:8]])
    finally:
        torch.set_num_threads(before)
    one, two = (encodings_in(tmp_path / name).values() for name in "12")
    errors = [error(a["hidden_states"], b["hidden_states"]) for a, b in zip(one, two, strict=True)]
    assert len(errors) == 8 and max(errors) < 1e-5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtype_rounds_only_the_result(dtype, encode, out, tmp_path):
    encode(to="exact")
    encode("--dtype", dtype)
    for exact, found in zip(
        *(encodings_in(f).values() for f in (tmp_path / "exact", out)), strict=True
    ):
        assert found["hidden_states"].dtype == getattr(torch, dtype)
        assert torch.equal(found["hidden_states"], exact["hidden_states"].to(getattr(torch, dtype)))
        assert found["input_ids"].dtype == torch.int64


def test_values_beyond_float16_are_reported(encode, out, tmp_path):
    model = Model.fixture("t5")
    model.tensors["enc.output_norm.weight"] *= 1e6
    path = model.write(tmp_path / "m.gguf")
    status, _, errors = encode("--dtype", "float16", prompts=["a fox"], model=path)
    assert status == 1 and "line 1: its values are too large for float16" in errors
    assert encode("--dtype", "bfloat16", prompts=["a fox"], model=path)[0] == 0


def test_a_rerun_does_only_what_is_missing(encode, out, batches):
    encode(prompts=PROMPTS[:20])
    before, batches[:] = contents(out), []
    _, printed, _ = encode(prompts=[*PROMPTS[10:25], PROMPTS[24]])
    assert "5 encoded, 10 already there, 0 left out" in printed
    assert sum(map(len, batches)) == 5
    assert all(contents(out)[name] == data for name, data in before.items() if "shard" in name)
    sources = [(line["source"], line["prompt"]) for line in index_of(out)]
    assert sources[:16] == [
        (f"line {n}", p) for n, p in enumerate([*PROMPTS[10:25], PROMPTS[24]], 1)
    ]
    assert sources[16:] == [(None, prompt) for prompt in sorted(PROMPTS[:10])]


@pytest.mark.parametrize("damage", ["shard removed", "shard cut", "index removed", "index cut"])
def test_a_rerun_mends_the_folder(damage, encode, out):
    encode()
    whole = contents(out)
    file = shards_in(out)[2] if "shard" in damage else out / "index.jsonl"
    file.unlink()
    if "cut" in damage:
        file.write_bytes(whole[file.name][:-9])
    assert encode()[0] == 0 and contents(out) == whole


@pytest.mark.parametrize(
    ("options", "model", "named"),
    [
        (["--layer", 1], GEMMA, "layer -1, not 1"),
        (["--chat"], GEMMA, "chat false, not true"),
        (["--dtype", "float16"], GEMMA, 'dtype "float32", not "float16"'),
        ([], T5, "other files than these, the first named gemma2.gguf"),
    ],
)
def test_other_settings_are_refused(options, model, named, encode, out):
    encode(prompts=PROMPTS[:3])
    before = contents(out)
    status, _, errors = encode(*options, model=model)
    assert status == 1 and named in errors and contents(out) == before


def test_a_model_is_known_by_its_contents(encode, tmp_path):
    path = Path(shutil.copy(GEMMA, tmp_path / "renamed.gguf"))
    encode()
    assert "40 already there" in encode(model=path)[1]
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"\1")
    assert "other files" in encode(model=path)[2]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("index.jsonl", "mine", "but no settings.json"),
        ("settings.json", '{"theme": "dark"}', "another program's"),
        ("settings.json", "[", "damaged"),
        ("settings.json", '{"lazygguf.shards": 2}', "format version 2"),
    ],
)
def test_others_files_are_not_replaced(name, text, message, encode, out):
    out.mkdir()
    (out / name).write_text(text)
    assert message in encode()[2] and contents(out) == {name: text.encode()}


def test_a_bad_prompt_is_reported_by_its_line(command, out, tmp_path):
    texts = ["a fox", "", "fox " * 9000, "x" * 200_001, 7, "a cat"]
    lines = [json.dumps({"text": text}) for text in texts]
    (tmp_path / "p.jsonl").write_text("\n".join([*lines, "{"]))
    options = ["-f", tmp_path / "p.jsonl", "--column", "text", "--output-dir", out]
    status, printed, errors = command("encode", QWEN, *options)
    assert status == 1 and "2 encoded, 0 already there, 5 left out" in printed
    said = {2: "it has 0 tokens", 3: "it has", 4: "it has 200001 characters", 5: "it holds 7"}
    for line, problem in (said | {7: "this is not JSON"}).items():
        assert f"p.jsonl: line {line}: {problem}" in errors
    assert list(encodings_in(out)) == ["a fox", "a cat"]


def test_nan_spoils_only_its_own_prompt_and_a_rerun_tries_it_again(
    encode, out, tmp_path, monkeypatch
):
    run = encoder.hidden_states_of_batch

    def third_is_nan(model, all_ids, layer):
        return [x * torch.nan if at == 2 else x for at, x in enumerate(run(model, all_ids, layer))]

    with monkeypatch.context() as patch:
        patch.setattr(encoder, "hidden_states_of_batch", third_is_nan)
        status, printed, errors = encode(prompts=PROMPTS[:8])
    assert status == 1 and "7 encoded" in printed and errors.count("NaN") == 1
    assert "1 encoded, 7 already there" in encode(prompts=PROMPTS[:8])[1]
    assert list(encodings_in(out)) == PROMPTS[:8]


def test_it_gives_up_when_no_prompt_works(encode, out, monkeypatch):
    nan = lambda model, all_ids, layer: [torch.tensor([torch.nan])] * len(all_ids)  # noqa: E731
    monkeypatch.setattr(encoder, "hidden_states_of_batch", nan)
    status, _, errors = encode()
    assert status == 1 and "none of the first 8 prompts" in errors and contents(out) == {}


@pytest.mark.parametrize(
    ("raised", "where", "status", "message"),
    [
        (KeyboardInterrupt(), (), 130, "Stopped"),
        (MemoryError(), (), 1, "Out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory.\nTried 2 GiB"), (), 1, "Out of memory"),
        (OSError(errno.ENOSPC, "No space left on device"), (os, "fsync"), 1, "is full"),
    ],
    ids=["Ctrl+C", "RAM", "GPU", "disk"],
)
def test_a_stop_is_one_line_and_a_rerun_finishes(
    raised, where, status, message, encode, out, tmp_path, monkeypatch
):
    encode(to="unbroken")
    failing_after(3, raised, monkeypatch, *where)
    found, _, errors = encode()
    assert found == status and message in errors and len(errors.splitlines()) == 1
    assert 0 < len(shards_in(out)) < 5 and not list(out.glob(".*"))
    assert len(index_of(out)) == 8 * len(shards_in(out))
    assert encode()[0] == 0 and contents(out) == contents(tmp_path / "unbroken")


@marks.other_programs
@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_killed_twice_and_rerun_equals_an_unbroken_run(command, out, tmp_path):
    prompts = [f"{number} {PROMPTS[number % 40]} " * 12 for number in range(400)]
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    arguments = ["encode", GEMMA, "-f", tmp_path / "p.txt", "--device", "cpu", "--output-dir"]
    assert command(*arguments, tmp_path / "unbroken")[0] == 0
    total = len(shards_in(tmp_path / "unbroken"))
    for sent, share in ((signal.SIGTERM, 0.1), (signal.SIGKILL, 0.5)):
        process = subprocess.Popen(
            [sys.executable, pack.__file__, *arguments, out], stderr=subprocess.PIPE, text=True
        )
        while len(shards_in(out)) < share * total and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(sent)
        errors = process.communicate()[1]
        assert share * total <= len(shards_in(out)) < total
        if sent == signal.SIGTERM:
            assert process.returncode == 130
            assert errors.startswith("lazygguf: Stopped.") and len(errors.splitlines()) == 1
    (out / ".lazygguf-0.partial").write_bytes(b"half")
    assert command(*arguments, out)[0] == 0
    assert contents(out) == contents(tmp_path / "unbroken")


@pytest.mark.skipif(os.name == "nt", reason="needs a umask")
def test_outputs_get_the_usual_permissions(encode, command, out, tmp_path):
    before = os.umask(0o027)
    try:
        encode()
        command("encode", GEMMA, "a", "-o", out / "one.safetensors")
    finally:
        os.umask(before)
    assert out.stat().st_mode & 0o777 == 0o750
    assert {path.stat().st_mode & 0o777 for path in out.iterdir()} == {0o640}


def test_captions_are_found_by_their_files(command, out, tmp_path, caplog):
    for name, text in {"a.png": "", "a.txt": "a fox\non a stone\n", "b.png": ""}.items():
        (tmp_path / name).write_text(text)
    assert command("encode", GEMMA, "a cat", "-f", tmp_path, "--output-dir", out)[0] == 0
    sources = [(line["source"], line["prompt"]) for line in index_of(out)]
    assert sources == [("argument 1", "a cat"), ("a.txt", "a fox\non a stone")]
    assert "with no caption: b.png" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "x", "--dtype", "float16"], "--dtype: this option needs --output-dir"),
        (["--output-dir", "x", "--type", "wan"], "not inside a ComfyUI. Give --comfyui"),
        (["--output-dir", "x", "--comfyui", "."], "--comfyui: this option needs --type"),
        (["--output-dir", "x", "--comfyui", ".", "--type", "wan"], "not ComfyUI's folder"),
        (["--output-dir", "x", "--comfyui", ".", "--type", "wan", "--chat"], "its own template"),
        (["--output-dir", "x", "--workers", 2], "--workers: this option needs --ray"),
        (["--output-dir", "x", "--layer", 9], "no layer 9"),
        (["--output-dir", GEMMA], "this is not a folder"),
    ],
)
def test_refusals(options, message, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, errors = command("encode", GEMMA, "a fox", *options)
    assert status == 1 and message in errors and contents(tmp_path) == {}


def test_no_damage_to_a_shards_values_is_kept(encode, out, caplog):
    encode(prompts=PROMPTS[:2])
    whole, (shard,) = contents(out), shards_in(out)
    data = whole[shard.name]
    at_prompt = data.index(b"red red")
    for at, other in ((len(data) - 64, bytes(64)), (len(data) // 2, b"\xff"), (at_prompt, b"b")):
        shard.write_bytes(data[:at] + other + data[at + len(other) :])
        assert "2 encoded" in encode(prompts=PROMPTS[:2])[1] and contents(out) == whole
    assert len(warnings_in(caplog)) == 3


def test_a_second_run_is_refused_while_the_first_lasts(encode, out, monkeypatch):
    run, seconds = encoder.hidden_states_of_batch, []

    def with_a_second_run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(encoder, "hidden_states_of_batch", run)
            seconds.extend([encode("--layer", 1), encode()])
        return run(*arguments)

    monkeypatch.setattr(encoder, "hidden_states_of_batch", with_a_second_run)
    assert encode(prompts=PROMPTS[:9])[0] == 0 and len(seconds) == 4
    assert all(status == 1 and "another run is writing" in errors for status, _, errors in seconds)
    assert json.loads(contents(out)["settings.json"])["layer"] == -1
    assert list(encodings_in(out)) == PROMPTS[:9] and not list(out.glob(".*"))


def test_matmul_is_one_of_a_folders_settings(encode, out, tmp_path):
    options = {
        "prompts": PROMPTS[:3],
        "model": Model.fixture("qwen3").quantized().write(tmp_path / "q.gguf"),
    }
    assert encode("--matmul", "int8", **options)[0] == encode(to="exact", **options)[0] == 0
    exact = encodings_in(tmp_path / "exact")
    for prompt, tensors in encodings_in(out).items():
        assert 1e-4 < error(tensors["hidden_states"], exact[prompt]["hidden_states"]) < 0.05
    status, _, errors = encode(**options)
    assert status == 1 and 'matmul "int8", not "exact"' in errors
    assert 'matmul "exact", not "int8"' in encode("--matmul", "int8", to="exact", **options)[2]
