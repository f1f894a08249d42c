"""Ollama's files give the same weights as llama.cpp's file and its projector."""

import numpy as np
import pytest

from lazygguf.loader import gguf_clip_loader
from lazygguf.reports import report
from support.files import Model, assert_same
from support.logs import warnings_in
from support.ollama import NAMES, as_ollama
from support.originals import FIXTURES, projector_of


@pytest.mark.parametrize("name", NAMES)
def test_the_tower_inside_is_the_projector(name, tmp_path, caplog):
    path, theirs = as_ollama(name).write(tmp_path / "m.gguf"), FIXTURES / f"{name}.gguf"
    assert_same(gguf_clip_loader(path), gguf_clip_loader(theirs, projector_of(name)))
    assert_same(gguf_clip_loader(path, None), gguf_clip_loader(theirs, None))
    found = report.inspect(path)
    assert (found.projector, found.missing, warnings_in(caplog)) == ("m.gguf", [], [])


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.without(r"v\.blk\.1\.attn_q"),
        lambda model: model.tensors.update({"v.blk.0.new.weight": np.ones(4, "f")}),
    ],
)
def test_a_tower_that_cannot_be_mapped_leaves_the_text(edit, tmp_path, caplog):
    edit(model := as_ollama("gemma3"))
    found = gguf_clip_loader(model.write(tmp_path / "m.gguf"))
    assert_same(found, gguf_clip_loader(FIXTURES / "gemma3.gguf", None))
    assert ["m.gguf is left out" in warning for warning in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("name", ["gemma4", "ministral"])
def test_the_text_of_a_model_whose_tower_is_unknown(name, tmp_path):
    model = Model.fixture(name)
    model.tensors["v.blk.0.attn_q.weight"] = np.ones((4, 4), "f")
    if name == "gemma4":
        model.metadata["tokenizer.ggml.model"] = "llama"
    found = gguf_clip_loader(model.write(tmp_path / "m.gguf"))
    assert_same(found, gguf_clip_loader(FIXTURES / f"{name}.gguf", None))
