"""Lists of prompts and folders of captions, as people and captioning tools write them."""

import json
import os

import pytest

from lazygguf.encode.prompts import read_prompt_file, read_prompts
from lazygguf.encode.prompts.tables import TableOptions
from lazygguf.errors import GGUFError
from support.logs import warnings_in

TEXTS = ['a sign that says "open"', "a fox, red, asleep", "two\nlines", "café; 猫", "a plain one"]


def test_a_text_file_has_one_on_each_line(saved):
    prompts = read_prompt_file(saved("p.txt", ' "a", fox \r\n\r\nb\u2028c\r\n', "utf-8-sig"))
    assert prompts == [('"a", fox', "line 1", ""), ("b\u2028c", "line 3", "")]


def test_json_lines(saved):
    lines = [json.dumps({"file": "a.png", "text": text}, ensure_ascii=False) for text in TEXTS]
    objects = read_prompts(saved("p.jsonl", "\r\n".join(lines)), TableOptions("text"))
    strings = read_prompts(saved("p.jsonl", "\n".join(map(json.dumps, TEXTS))))
    assert [prompt.text for prompt in objects] == [prompt.text for prompt in strings] == TEXTS


def test_a_folder_of_captions(saved, tmp_path, caplog):
    for name in ("a.PNG", "b.jpg", "sub/c.webp", "no caption.png", "broken.png"):
        saved(name, "")
    saved("a.txt", "a fox,\r\nasleep\r\n", "utf-8-sig")
    saved("B.jpg.txt", "a cat")
    saved("sub/c.caption", "")
    saved("broken.txt", "a dog", "utf-16")
    saved("README.txt", "my data set")
    saved("._a.txt", "macOS made this")
    assert read_prompt_file(str(tmp_path)) == [
        ("a cat", "B.jpg.txt", ""),
        ("a fox,\nasleep", "a.txt", ""),
        ("", "broken.txt", "this is not UTF-8 text (byte 0)"),
        ("", "sub/c.caption", ""),
    ]
    stray, bare = warnings_in(caplog)
    assert "no image: README.txt" in stray and "no caption: no caption.png" in bare


@pytest.mark.parametrize(
    ("name", "text", "column", "message"),
    [
        ("p.txt", "a fox", "text", "--column is for a file whose name ends in"),
        ("p.txt", "file\ttext\n1.png\ta fox\n", None, "parted by tabs"),
        ("p.csv.txt", "file,text\n1.png,a fox\n", None, r"ends in both \.csv and \.txt"),
        ("p.jsonl", '{"file": "a.png"}', "file", "holds file names"),
        ("p.jsonl", '{"text": "a"}', None, r"lacks a --column \(it has text\)"),
        ("p.jsonl", '{"text": "a"}', "caption", "lacks the key 'caption'"),
        ("p.jsonl", '"\\ud83d"', None, "half of a surrogate pair"),
        ("p.json", '[\n"a fox"\n]', None, "one prompt or object on each line"),
        ("p.xlsx", "PK\3\4\0", None, "CSV UTF-8"),
    ],
)
def test_refusals(name, text, column, message, saved):
    with pytest.raises(GGUFError, match=message):
        read_prompts(saved(name, text), TableOptions(column))


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_linked_subfolders_are_read_once_whatever_the_loops(saved, tmp_path, caplog):
    for name in ("set/cats/a.txt", "elsewhere/dogs/b.txt", "elsewhere/birds/c.txt", "beside.txt"):
        saved(name, name)
    links = {
        "set/a link to cats": "set/cats",
        "set/dogs": "elsewhere/dogs",
        "elsewhere/dogs/birds": "elsewhere/birds",
        "elsewhere/birds/dogs": "elsewhere/dogs",
        "set/cats/up": "set",
        "set/above": ".",
        "set/unplugged": "no such disk",
        "set/itself": "set/itself",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    assert read_prompt_file(str(tmp_path / "set")) == [
        ("set/cats/a.txt", "cats/a.txt", ""),
        ("elsewhere/dogs/b.txt", "dogs/b.txt", ""),
        ("elsewhere/birds/c.txt", "dogs/birds/c.txt", ""),
        ("", "itself", "this link leads nowhere"),
        ("", "unplugged", "this link leads nowhere"),
    ]
    assert "read already or lies above: a link to cats" in warnings_in(caplog)[0]
