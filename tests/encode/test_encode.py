"""`lazygguf encode -o`: its prompts, its file and its refusals."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from lazygguf.container import read_gguf
from lazygguf.encode import one_file
from lazygguf.vocab import load_tokenizer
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
    found, expected = (
        encoded(GEMMA, "-f", tmp_path / "prompts.txt"),
        encoded(GEMMA, "a cat", "café 猫"),
    )
    assert found.keys() == expected.keys() and all(
        torch.equal(found[key], expected[key]) for key in found
    )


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
        ([GEMMA, "a " * 9000], "encode takes 1 to 8192"),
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
def test_refusals(arguments, message, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "utf-16.txt").write_text("a cat", "utf-16")
    status, _, errors = command("encode", "-o", "out.safetensors", *arguments)
    assert status == 1 and message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["utf-16.txt"]


def test_a_cancel_while_writing_leaves_the_old_file(command, tmp_path, monkeypatch):
    def cancelled(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(one_file, "save_file", cancelled)
    (tmp_path / "out.safetensors").write_bytes(b"old")
    assert command("encode", GEMMA, "a", "-o", tmp_path / "out.safetensors")[0] == 130
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(os.name == "nt", reason="needs links and FIFOs")
def test_a_link_or_a_fifo_is_written_through(command, tmp_path):
    plain, link, fifo = (tmp_path / name for name in ("plain", "link", "fifo"))
    plain.write_bytes(b"old")
    plain.chmod(0o604)
    link.symlink_to("plain")
    assert command("encode", GEMMA, "a", "-o", link)[0] == 0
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


def test_the_demo(command):
    from_hub("google-t5/t5-base", "config.json", "tokenizer.json", "model.safetensors")
    status, printed, _ = command("demo")
    assert status == 0 and 0.999 < float(printed.split("Similarity:")[1].split()[0]) < 1
