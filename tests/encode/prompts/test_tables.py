"""CSV and TSV files as people, Excel and data sets write them: read right, or refused."""

import contextlib
import csv
import json
import random
import re

import pytest

from lazygguf.encode.prompts import read_prompt_file, read_prompts
from lazygguf.encode.prompts.tables import TableOptions
from lazygguf.errors import GGUFError
from support.folders import index_of
from support.originals import FIXTURES

TEXTS = ['a sign that says "open"', "a fox, red, asleep", "two\nlines", "café; 猫", "a plain one"]
TWO = ["a fox, red", "a cat"]


def texts(path, column=None, **options):
    return [prompt.text for prompt in read_prompts(path, TableOptions(column, **options))]


def write_csv(path, rows, **dialect):
    """As Excel's "CSV UTF-8"."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return str(path)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_excels_one_column(delimiter, tmp_path):
    rows = [[text] for text in TEXTS]
    path = write_csv(tmp_path / "p.CSV", [["text"], *rows], delimiter=delimiter)
    assert texts(path, "text") == TEXTS
    sources = [prompt.source for prompt in read_prompts(path, TableOptions("text"))]
    assert sources[2:4] == ["line 4", "line 6"]
    path = write_csv(tmp_path / "p.CSV", rows, delimiter=delimiter)
    assert texts(path, heading=False, delimiter=delimiter) == TEXTS


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("ending", "delimiter"), [*(("csv", d) for d in ",;\t|"), ("tsv", "\t")])
def test_a_column_by_heading_or_number(ending, delimiter, quoting, tmp_path):
    rows = [[f"{number}.png", text, "15"] for number, text in enumerate(TEXTS)]
    path, dialect = tmp_path / f"p.{ending}", dict(delimiter=delimiter, quoting=quoting)
    assert texts(write_csv(path, rows, **dialect), "2") == TEXTS
    path = write_csv(path, [["file", "text", "score"], *rows], **dialect)
    assert texts(path, "text") == texts(path, "2", heading=True) == TEXTS
    with pytest.raises(GGUFError, match=r"several columns \(file, text, score\)"):
        texts(path)
    with pytest.raises(GGUFError, match="Its first row is file, text, score"):
        texts(path, "caption")


@pytest.mark.parametrize("seed", range(40))
def test_random_cells_come_back_or_are_refused(seed, tmp_path):
    rng = random.Random(seed)
    count, delimiter = rng.randrange(1, 6), rng.choice(",;\t")
    cells = ["".join(rng.choices('ab ,;"\n\t', k=rng.randrange(6))) for _ in range(count)]
    expected = [f"x{cell}y" for cell in cells]
    rows = [["id", "text"], *enumerate(expected)]
    path = write_csv(tmp_path / rng.choice(["p.csv", "p.tsv"]), rows, delimiter=delimiter)
    assert texts(path, "text", quoting="csv") == expected
    with contextlib.suppress(GGUFError):
        assert texts(path, "text") == expected


@pytest.mark.parametrize("seed", range(40))
def test_random_quotation_marks_in_a_published_tsv_are_text(seed, saved):
    rng = random.Random(seed)
    words = ['"OPEN"', '"Dusk', '24"', "a", "fox"]
    expected = [" ".join(rng.choices(words, k=rng.randrange(1, 4))) for _ in range(4)]
    path = saved("p.tsv", "Prompt\tCategory\n" + "".join(f"{text}\tThings\n" for text in expected))
    assert texts(path, "Prompt") == expected


@pytest.mark.parametrize(
    ("text", "column", "options"),
    [
        ("sep=;\r\nFILE;TEXT\r\na.png;a fox, red\r\nb.png;a cat\r\n", "text", {}),
        ('file_name, text\n1.png, "a fox, red"\n2.png, a cat\n', "text", {}),
        ('1.png, "a fox, red"\n2.png, a cat\n', "2", {}),
        ('1.png,"a fox, red",n/a\n2.png,a cat,1\n', "2", {}),
        ('1.png,"a fox, red",2\n2.png,a cat,1\n', "2", {}),
        ("file;size, px;image caption\na;1;a fox, red\nb;2;a cat\n", "Image Caption", {}),
        ("text\na fox, red\na cat\n", "text", {}),
        ('\n,,\ntext,,\n"a fox, red",,\na cat,,\n,,\n', "text", {}),
        ('id,text\n1,"a fox, red"\n\ufeffid,text\n2,a cat\n', "text", {}),
        ('id,2024\n1,"a fox, red"\n2,a cat\n', "2024", {}),
        ('0,1\nx,"a fox, red"\ny,a cat\n', "1", {"heading": True}),
        ('"a fox, red",,\na cat,,\n,,\n', None, {"heading": False}),
        ("1.png;a fox, red\n2.png;a cat\n", "2", {}),
        ("1;a fox, red\n2;a cat\n", "2", {"delimiter": ";"}),
        ('"id"\t"text"\n1\t"a fox, red"\n2\t"a cat"\n', "text", {}),
    ],
)
def test_other_forms(text, column, options, saved):
    assert texts(saved("p.csv", text), column, **options) == TWO


MERGING = 'text,kind\n"Dusk at the pier,a\na bowl,b\na monitor of 24",c\n'


@pytest.mark.parametrize(
    ("name", "text", "column", "message"),
    [
        ("p.csv", "image caption\na fox\n", None, "may be a heading or a prompt.*--no-heading"),
        ("p.csv", "file, caption\n1.png, a fox\n", None, "several columns.*--column"),
        ("p.csv", "1.png,a fox\n2.png,a cat, asleep\n", None, "several columns.*--column"),
        ("p.csv", "file,caption\n1.png,a fox\n", "2", "may be a heading.*--heading"),
        ("p.csv", "file,image caption\n1.png,a fox\n", "2", "may be a heading"),
        ("p.csv", "Nr.,Beschreibung des Bildes\n1,a fox\n", "2", "may be a heading"),
        ("p.csv", "text\n1.png;a fox\n", "text", "line 2: it begins with a file name"),
        ("p.csv", "0,1\n1.png,a fox\n", "1", "may be a heading"),
        ("p.csv", "1;a fox, red\n2;a cat, blue\n", "2", "--delimiter"),
        ("p.csv", "a fox, red\na cat, blue\n", "1", "--delimiter"),
        ("p.csv", "a,text,b;text\n", "text", "--delimiter"),
        ("p.csv", "My set\nfile,text\n1.png,a fox\n", "text", "no column 'text'.*title"),
        ("p.csv", "text,text\na,b\n", "text", "several columns are called 'text'"),
        ("p.csv", "my cat.png,a cat\n2.JPG,a fox\n", "1", "holds file names"),
        ("p.csv", 'text\n"a cat\na dog\n', "text", "line 2 is not CSV.*--quoting none"),
        ("p.csv", MERGING, "text", "on line 2, quotation marks.*--quoting"),
        ("p.tsv", 'id\ttext\n1\ta cat\n2\t"a fox, red"\n', "text", "on line 3, quotation marks"),
        ("p.tsv", 'text\n"Dusk\na bowl\n24"\n', "text", "on line 2, quotation marks"),
    ],
)
def test_doubt_is_refused_with_the_option_that_ends_it(name, text, column, message, saved):
    with pytest.raises(GGUFError) as caught:
        texts(saved(name, text), column)
    assert re.search(message, str(caught.value))


def test_quoting_settles_it_either_way(saved):
    path = saved("p.csv", MERGING)
    assert texts(path, "text", quoting="none") == [
        '"Dusk at the pier',
        "a bowl",
        'a monitor of 24"',
    ]
    assert len(texts(path, "text", quoting="csv")) == 1


def test_a_row_that_does_not_fit_is_one_bad_prompt(saved):
    rows = [
        "a.png,a fox,",
        "b.png,a cat, red, asleep",
        ",",
        "d.png,,",
        "a dog,e.png,",
        "f.png,a, b",
    ]
    path = saved("p.csv", "\n".join(["file,text,", *rows]))
    assert [
        (p.source, p.problem or p.text) for p in read_prompt_file(path, TableOptions("text"))
    ] == [
        ("line 2", "a fox"),
        ("line 3", "it has 4 cells, and the first row 3"),
        ("line 5", "its cell is empty"),
        ("line 6", "it holds a file name"),
        ("line 7", "it has a cell past the last heading"),
    ]
    with pytest.raises(GGUFError, match="line 3: it has 4 cells"):
        texts(path, "text")


def test_each_command_takes_the_options(command, saved, tmp_path):
    path, model = saved("p.csv", 'x;"OPEN" sign\ny;fox\n'), FIXTURES / "llama.gguf"
    options = ["--column", 2, "--delimiter", ";", "--no-heading", "--quoting", "none"]
    expected = ['"OPEN" sign', "fox"]
    assert command("encode", model, "-f", path, *options, "--output-dir", tmp_path / "out")[0] == 0
    assert [line["prompt"] for line in index_of(tmp_path / "out")] == expected
    printed = command("compare", model, model, "--prompts", path, *options, "--json")[1]
    assert json.loads(printed)["conditioning"]["prompts"] == expected
    output = ["-o", tmp_path / "m-Q8_0.gguf"]
    assert "needs a prompt file" in command("quantize", model, *output, *options)[2]
    assert command("quantize", model, *output, "--calibrate", path, *options)[0] == 0
