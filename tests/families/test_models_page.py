"""The table of docs/models.md is the one that the families' records give."""

import runpy

from support.manual import read, rows
from support.pack import ROOT


def test_the_table_is_up_to_date():
    with_table, page = (
        runpy.run_path(ROOT / "tools/models_table.py")["with_table"],
        read("docs/models.md"),
    )
    assert page == with_table(page), "docs/models.md is stale: run `python tools/models_table.py`"


def test_a_row_says_what_to_load():
    table = rows("docs/models.md")
    assert ["Flux.1, SD3", "T5-XXL v1.1, beside CLIP-L", "`flux`, `sd3`", "dual", "no"] in table
    assert ["MiniMax H3", "Qwen3-VL 32B", "`minimax`", "single", "for images"] in table
    assert "[UMT5-XXL](https://huggingface.co/city96/umt5-xxl-encoder-gguf)" in read(
        "docs/models.md"
    )
