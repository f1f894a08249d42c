"""Prompt files as people, Excel and captioning tools write them."""

import csv
import json
import random

import pytest

from lazygguf.encode.prompt_files import read_prompt_file, read_prompts
from lazygguf.errors import GGUFError
from support.logs import warnings_in

TEXTS = ['a sign that says "open"', "a fox, red, asleep", "two\nlines", "café; 猫", "a plain one"]


@pytest.fixture
def saved(tmp_path):
    def save(name, text, encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return save


def write_csv(path, rows, **dialect):
    """As Excel's "CSV UTF-8"."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return str(path)


def test_a_text_file_has_one_on_each_line(saved):
    prompts = read_prompt_file(saved("p.txt", ' "a", fox \r\n\r\nb\u2028c\r\n', "utf-8-sig"))
    assert prompts == [('"a", fox', "line 1", ""), ("b\u2028c", "line 3", "")]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_excels_one_column(delimiter, tmp_path):
    path = write_csv(tmp_path / "p.CSV", [[text] for text in TEXTS], delimiter=delimiter)
    assert read_prompts(path) == TEXTS
    assert [p.source for p in read_prompt_file(path)][2:4] == ["line 3", "line 5"]
    write_csv(tmp_path / "p.CSV", [[text] for text in ["text", *TEXTS]], delimiter=delimiter)
    assert read_prompts(path, "text") == TEXTS


def test_a_heading_that_is_taken_for_a_prompt_is_warned_of(saved, caplog):
    assert read_prompts(saved("p.csv", "caption\na fox\n")) == ["caption", "a fox"]
    assert "If it is a heading, give it as --column" in warnings_in(caplog)[0]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_column_by_heading_or_number(delimiter, tmp_path):
    rows = [[f"{number}.png", text, "1,5"] for number, text in enumerate(TEXTS)]
    path = write_csv(tmp_path / "p.csv", [["file", "text", "score"], *rows], delimiter=delimiter)
    assert read_prompts(path, "text") == TEXTS
    with pytest.raises(GGUFError, match=r"several columns \(file, text, score\)"):
        read_prompts(path)
    with pytest.raises(GGUFError, match="Its first row is file, text, score"):
        read_prompts(path, "caption")
    assert read_prompts(write_csv(tmp_path / "p.csv", rows, delimiter=delimiter), "2") == TEXTS


@pytest.mark.parametrize("seed", range(20))
def test_random_cells_come_back(seed, tmp_path):
    rng = random.Random(seed)
    texts = ["x" + "".join(rng.choices('ab ,;"\n\t', k=rng.randrange(9))) + "y" for _ in range(9)]
    rows = [["id", "text"], *([number, text] for number, text in enumerate(texts))]
    path = write_csv(tmp_path / "p.csv", rows, delimiter=rng.choice(",;\t"))
    assert read_prompts(path, "text") == texts


def test_a_row_with_other_cells_is_one_bad_prompt(saved):
    path = saved("p.csv", "file,text\na.png,a fox\nb.png,a cat, asleep\n,\nc.png,a dog\nd.png,\n")
    assert read_prompt_file(path, "text") == [
        ("a fox", "line 2", ""),
        ("", "line 3", "it has 3 cells, and the first row 2"),
        ("a dog", "line 5", ""),
        ("", "line 6", "its cell is empty"),
    ]
    with pytest.raises(GGUFError, match="line 3: it has 3 cells"):
        read_prompts(path, "text")


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("sep=;\r\nFILE;TEXT\r\na.png;a fox, red\r\nb.png;a cat\r\n", "text"),
        ('"a fox, red",,\na cat,,\n,,\n', None),
        ("a fox, red\na cat\n", None),
    ],
    ids=["a hint and capitals", "empty columns", "typed by hand"],
)
def test_other_forms_of_csv(text, column, saved):
    assert read_prompts(saved("p.csv", text), column) == ["a fox, red", "a cat"]


def test_json_lines(saved):
    lines = [json.dumps({"file": "a.png", "text": text}, ensure_ascii=False) for text in TEXTS]
    assert read_prompts(saved("p.jsonl", "\r\n".join(lines)), "text") == TEXTS
    assert read_prompts(saved("p.jsonl", "\n".join(map(json.dumps, TEXTS)))) == TEXTS


def test_a_folder_of_captions(saved, tmp_path, caplog):
    for name in ("a.PNG", "b.jpg", "sub/c.webp", "no caption.png", "broken.png"):
        saved(name, "")
    saved("a.txt", "a fox,\r\nasleep\r\n", "utf-8-sig")
    saved("b.jpg.txt", "a cat")
    saved("sub/c.caption", "")
    saved("broken.txt", "a dog", "utf-16")
    saved("README.txt", "my data set")
    saved("._a.txt", "macOS made this")
    assert read_prompt_file(str(tmp_path)) == [
        ("a fox,\nasleep", "a.txt", ""),
        ("a cat", "b.jpg.txt", ""),
        ("", "broken.txt", "this is not UTF-8 text (byte 0)"),
        ("", "sub/c.caption", ""),
    ]
    stray, bare = warnings_in(caplog)
    assert "no image: README.txt" in stray and "no caption: no caption.png" in bare


@pytest.mark.parametrize(
    ("name", "text", "column", "message"),
    [
        ("p.txt", "a fox", "text", "--column is for a file whose name ends in"),
        ("p.csv", 'a fox\n"a cat\na dog\n', None, "line 2 is not CSV"),
        ("p.csv", "text,text\na,b\n", "text", "several columns are called 'text'"),
        ("p.jsonl", '{"text": "a"}', None, r"lacks a --column \(it has text\)"),
        ("p.jsonl", '{"text": "a"}', "caption", "lacks the key 'caption'"),
        ("p.jsonl", '"\\ud83d"', None, "half of a surrogate pair"),
        ("p.json", '[\n"a fox"\n]', None, "one prompt or object on each line"),
        ("p.xlsx", "PK\3\4\0", None, "CSV UTF-8"),
    ],
)
def test_refusals(name, text, column, message, saved):
    with pytest.raises(GGUFError, match=message):
        read_prompts(saved(name, text), column)
