"""Each mix gives the types that llama-quantize gave, as recorded in the fixtures."""

import json

import pytest

from fixtures.llama_cpp import MIXED, grown, types_by_layer
from lazygguf.quantize.planning import rules_for
from lazygguf.quantize.sources import open_model

RECORDED = json.loads(MIXED.read_text())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(grown("llama", 256, 17).write(tmp_path_factory.mktemp("mixes") / "m.gguf"))


@pytest.mark.parametrize("mix", RECORDED)
def test_each_mix_has_the_recorded_types(mix, model):
    assert types_by_layer(rules_for(model).types(mix)) == RECORDED[mix]
