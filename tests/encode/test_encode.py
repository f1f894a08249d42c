"""`lazygguf encode -o`: its prompts, its file and its refusals."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from lazygguf.container import read_gguf
from lazygguf.encode import bulk, encoder, one_file
from lazygguf.vocab import load_tokenizer
from support import marks
from support.files import error
from support.folders import captions, contents
from support.originals import FIXTURES
from support.places import from_hub

GEMMA = FIXTURES / "gemma2.gguf"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma2", "<bos><start_of_turn>user\na cat<end_of_turn>\n<start_of_turn>model\n"),
        ("qwen2", "<|im_start|>user\na cat<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_chat_wraps_the_prompt(name, text, encoded):
    ids = encoded(FIXTURES / f"{name}.gguf", "--chat", "a cat")["input_ids.0"].tolist()
    tokenizer = load_tokenizer(read_gguf(FIXTURES / f"{name}.gguf"))
    assert tokenizer.decode(ids, special=True) == text
    assert {"<start_of_turn>", "<|im_start|>"} & set(tokenizer.pieces(ids))


@pytest.mark.parametrize(
    "saved",
    [
        "a cat\ncafé 猫\n",
        "a cat\r\ncafé 猫\r\n",
        "\ufeffa cat\ncafé 猫",
        "\n\na cat\n \t\n\r\ncafé 猫\n\n",
        "a cat\rcafé 猫\r",
        "a cat \n café 猫\t\n",
    ],
)
def test_a_prompt_file_as_people_save_it(saved, encoded, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(saved.encode())
    assert len(encoded(GEMMA, "-f", tmp_path / "prompts.txt")) == 4
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert json.loads(file.metadata()["prompts"]) == ["a cat", "café 猫"]


def test_prompts_run_in_batches_and_each_keeps_its_number(encoded, batches, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "SHARD_PROMPTS", 3)
    distinct = captions(5)[::-1]
    prompts = [*distinct, distinct[3], distinct[0]]
    (tmp_path / "p.txt").write_text("\n".join(prompts[2:]))
    found = encoded(GEMMA, "-f", tmp_path / "p.txt", *prompts[:2])
    assert list(map(len, batches)) == [3, 2] and len(found) == 2 * len(prompts)
    alone = {prompt: encoded(GEMMA, prompt) for prompt in distinct}
    for number, prompt in enumerate(prompts):
        assert torch.equal(found[f"input_ids.{number}"], alone[prompt]["input_ids.0"])
        assert error(found[f"hidden_states.{number}"], alone[prompt]["hidden_states.0"]) < 1e-5


def test_the_model_is_not_hashed_and_runs_on_the_cpu(encoded, monkeypatch):
    monkeypatch.setattr(encoder, "file_digest", lambda path: pytest.fail(f"{path} was hashed"))
    monkeypatch.setattr("lazygguf.cli.encode_job.default_device", lambda: "a GPU")
    assert encoded(GEMMA, "a")["hidden_states.0"].dtype == torch.float32


def test_the_saved_format(encoded, tmp_path):
    assert sorted(encoded(GEMMA, "a", "b")) == [
        "hidden_states.0",
        "hidden_states.1",
        "input_ids.0",
        "input_ids.1",
    ]
    with safe_open(tmp_path / "out.safetensors", "pt") as saved:
        assert saved.metadata() == {
            "lazygguf.encoding": "1",
            "model": "gemma2.gguf",
            "layer": "-1",
            "chat": "false",
            "prompts": json.dumps(["a", "b"]),
        }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([GEMMA], "no prompt"),
        ([GEMMA, "a", "--layer", 4], "no layer 4"),
        ([GEMMA, "a", "a " * 9999, "a " * 9000], "argument 2: it has 10001 tokens, and encode"),
        ([FIXTURES / "qwen3.gguf", "a", ""], "argument 2: it has 0 tokens"),
        ([GEMMA, "-f", "long.txt"], "long.txt: line 2: it has 9001 tokens"),
        ([GEMMA, "a", "-f", "bad.jsonl"], "bad.jsonl: line 2: this is not JSON"),
        ([GEMMA, "-f", "long.txt", "-o", "long.txt"], "would replace"),
        ([GEMMA, "a", "-o", "."], "existing folder"),
        ([GEMMA, "a", "--device", "nowhere"], "cannot use this device"),
        ([GEMMA, "-f", "utf-16.txt"], "Save it as UTF-8"),
        ([GEMMA, "-f", "absent.txt"], "absent.txt"),
        ([GEMMA, "a", "-o", "model.GGUF"], "would replace"),
        ([GEMMA, "a", "-o", "no/out.safetensors"], "existing folder"),
        ([FIXTURES / "t5.gguf", "a", "--chat"], "no turn markers"),
        ([FIXTURES / "gpt-oss.gguf", "a"], "does not run GPT-OSS"),
        ([FIXTURES / "ministral.gguf", "a"], "'yarn' position scaling"),
    ],
)
def test_refusals_come_before_any_work(arguments, message, command, batches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "utf-16.txt").write_text("a cat", "utf-16")
    (tmp_path / "long.txt").write_text("a\n" + "a " * 9000)
    (tmp_path / "bad.jsonl").write_text('"a"\n{')
    before = contents(tmp_path)
    status, _, errors = command("encode", "-o", "out.safetensors", *arguments)
    assert status == 1 and message in errors
    assert contents(tmp_path) == before and batches == []


def test_too_many_prompts_for_one_header_are_refused(command, batches, tmp_path, monkeypatch):
    monkeypatch.setattr(one_file, "HEADER_BYTES", 1000)
    status, _, errors = command("encode", GEMMA, *captions(7), "-o", tmp_path / "out")
    assert status == 1 and "Give --output-dir" in errors and batches == []


@pytest.fixture
def old_file(tmp_path):
    (tmp_path / "out.safetensors").write_bytes(b"old")
    return tmp_path / "out.safetensors"


def test_nan_in_one_prompt_leaves_the_old_file(command, old_file, monkeypatch):
    run = encoder.hidden_states_of_batch

    def last_is_nan(*arguments):
        *others, last = run(*arguments)
        return [*others, last * torch.nan]

    monkeypatch.setattr(encoder, "hidden_states_of_batch", last_is_nan)
    status, _, errors = command("encode", GEMMA, "a", "a cat", "-o", old_file, "--force")
    assert status == 1 and "gemma2.gguf: the text encoder gave values that are NaN" in errors
    assert contents(old_file.parent) == {old_file.name: b"old"}


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda sent: sent.name)
@pytest.mark.parametrize(
    ("module", "step"),
    [(encoder, "hidden_states_of_batch"), (one_file, "plan_safetensors")],
    ids=["encoding", "writing"],
)
def test_a_stop_leaves_the_old_file(sent, module, step, command, old_file, monkeypatch):
    run = getattr(module, step)

    def stopped(*arguments):
        run(*arguments)
        assert signal.getsignal(sent) is signal.default_int_handler  # Or it would end pytest.
        signal.raise_signal(sent)

    monkeypatch.setattr(module, step, stopped)
    # A shell starts a job in the background with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, _, errors = command("encode", GEMMA, "a", "-o", old_file, "--force")
    finally:
        signal.signal(signal.SIGINT, before)
    assert status == 130 and errors == "lazygguf: Stopped, and nothing was written.\n"
    assert contents(old_file.parent) == {old_file.name: b"old"}


@pytest.mark.skipif(os.name == "nt", reason="needs links and FIFOs")
def test_a_link_or_a_fifo_is_written_through(command, tmp_path):
    plain, link, fifo = (tmp_path / name for name in ("plain", "link", "fifo"))
    plain.write_bytes(b"old")
    plain.chmod(0o604)
    link.symlink_to("plain")
    assert command("encode", GEMMA, "a", "-o", link, "--force")[0] == 0
    assert link.is_symlink() and plain.stat().st_mode & 0o777 == 0o604
    os.mkfifo(fifo)
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(fifo.read_bytes)
        assert command("encode", GEMMA, "a", "-o", fifo)[:2] == (0, "")
    found = safetensors.torch.load(received.result())["hidden_states.0"]
    assert fifo.is_fifo() and torch.equal(found, load_file(plain)["hidden_states.0"])


def test_a_link_to_a_model_is_not_written_through(command, tmp_path):
    (tmp_path / "other.gguf").write_bytes(b"model")
    (tmp_path / "link").symlink_to("other.gguf")
    assert "would replace" in command("encode", GEMMA, "a", "-o", tmp_path / "link")[2]
    assert (tmp_path / "other.gguf").read_bytes() == b"model"


@marks.full_size
def test_the_demo(command):
    from_hub("google-t5/t5-base", "config.json", "tokenizer.json", "model.safetensors")
    status, printed, _ = command("demo")
    assert status == 0 and 0.999 < float(printed.split("Similarity:")[1].split()[0]) < 1
