"""Which files `quantize` takes for a model: those of its index, or a set beyond doubt."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import save_file

from support.sources import read_back

KEYS = [*(f"blocks.{number}.bias" for number in range(5)), "head.modulation"]
INDEX = "model.safetensors.index.json"


def save_shards(folder, names, value=1.0, index=None):
    """A model whose values say which set it is."""
    folder.mkdir(exist_ok=True)
    where = {key: names[number % len(names)] for number, key in enumerate(KEYS)}
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save_file({k: torch.full((2,), value) for k in KEYS if where[k] == name}, folder / name)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": where}))
    return folder


def numbered(pattern, count, first=1, last=None):
    return [pattern.format(n, count) + ".safetensors" for n in range(first, (last or count) + 1)]


USUAL = "model-{:05}-of-{:05}"


@pytest.fixture
def values_from(quantized):
    def run(source):
        tensors = read_back(quantized(source, "F32"))[1]
        assert sorted(tensors) == KEYS
        return {float(values[0]) for _, values in tensors.values()}

    return run


@pytest.mark.parametrize(
    "names",
    [
        numbered(USUAL, 2),
        numbered(USUAL, 2, first=0),
        numbered("model-{}-of-{}", 3),
        numbered("model.safetensors-{:05}-of-{:05}", 2),
        ["embedders.safetensors", "layers.safetensors"],
        ["only.safetensors"],
    ],
)
def test_the_index_decides_beside_older_weights(names, values_from, tmp_path):
    folder = save_shards(tmp_path / "m", numbered(USUAL, 4), 9.0)
    save_shards(folder, ["model.safetensors"], 8.0)
    save_shards(folder, names, 2.0, INDEX)
    for source in (folder, folder / INDEX, folder / names[-1]):
        assert values_from(source) == {2.0}
    assert values_from(folder / numbered(USUAL, 4)[0]) == {9.0}


def test_a_variants_index_is_for_its_own_shards(values_from, tmp_path):
    stem = "diffusion_pytorch_model"
    half = numbered(stem + ".fp16-{:05}-of-{:05}", 2)
    folder = save_shards(tmp_path / "m", half, 3.0, f"{stem}.safetensors.index.fp16.json")
    assert values_from(folder) == {3.0}
    save_shards(folder, [f"{stem}.safetensors"], 4.0)
    assert values_from(folder) == {4.0} and values_from(folder / half[0]) == {3.0}


def test_shards_that_transformers_saved(quantized, tmp_path):
    config = transformers.CLIPTextConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=2)
    model = transformers.CLIPTextModelWithProjection(config)
    model.save_pretrained(tmp_path / "clip", max_shard_size="20KB")
    found = read_back(quantized(tmp_path / "clip", "F32"))[1]
    assert (
        len(list(tmp_path.glob("clip/*.safetensors"))) > 2
        and found.keys() == model.state_dict().keys()
    )


@pytest.mark.parametrize(
    "names",
    [
        numbered(USUAL, 3),
        numbered(USUAL, 2, first=0),
        numbered("wan_{}_of_{}", 3),
        numbered("model-{:02}-of-{:02}.fp16", 2),
    ],
)
def test_one_whole_set_needs_no_index(names, values_from, refusal, tmp_path):
    folder = save_shards(tmp_path / "m", names)
    (folder / f"._{names[0]}").write_text("macOS made this")
    assert values_from(folder) == values_from(folder / names[1]) == {1.0}
    os.remove(folder / names[-1])
    for source in (folder, folder / names[0]):
        assert f"the shards {names[-1]} are missing" in refusal(source)


@pytest.mark.parametrize(
    "other", [numbered(USUAL, 4), numbered(USUAL, 4)[:1], ["model.safetensors"]]
)
def test_two_sets_without_an_index_are_refused_by_name(other, refusal, tmp_path):
    folder = save_shards(save_shards(tmp_path / "m", other), numbered(USUAL, 2))
    message = refusal(folder)
    assert "-of-00002.safetensors" in message and other[-1] in message


def test_numbered_files_are_shards_unless_they_are_versions(values_from, refusal, tmp_path):
    names = numbered("model-part{}", 3)
    assert "may be shards of one model" in refusal(save_shards(tmp_path / "a", names) / names[0])
    for epoch in (1, 2):
        save_shards(tmp_path / "b", [f"tuned-{epoch}.safetensors"], float(epoch))
    assert values_from(tmp_path / "b/tuned-2.safetensors") == {2.0}


def test_shards_that_are_not_of_one_model_are_refused(refusal, tmp_path):
    names = numbered(USUAL, 2)
    folder = save_shards(tmp_path / "m", names, index=INDEX)
    os.remove(folder / names[1])
    assert f"the shards {names[1]} are missing" in refusal(folder)
    save_file({KEYS[0]: torch.ones(2)}, folder / names[1])
    assert f"it lacks {KEYS[1]}" in refusal(folder)
    os.remove(folder / INDEX)
    assert f"another shard has its tensors {KEYS[0]}" in refusal(folder)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "../a.safetensors"}, "outside its folder"),
        ({"a": 1}, "no weight_map"),
        ([], "no weight_map"),
    ],
)
def test_a_faulty_index(weight_map, message, refusal, tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert message in refusal(tmp_path)
