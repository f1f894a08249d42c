"""Run forwards on the original weights, the converter steps give llama.cpp's own files."""

from collections import defaultdict

import pytest
import torch

from fixtures.models import MODELS
from lazygguf.container import GGUFMetadata, read_gguf
from lazygguf.families import FAMILIES, names
from lazygguf.families.detect import identify
from lazygguf.families.steps import Step
from lazygguf.weights.stored import StoredWeights
from support.files import Model
from support.originals import FIXTURES, comfy_weights

MOST_BLOCKS = 32
PROJECTORS = [f"mmproj/{path.stem}" for path in sorted(FIXTURES.glob("mmproj/*"))]


def under_gguf_names(schema, weights, prefix):
    """The original weights that the schema has a name for."""
    found = {}
    for entry in (*schema.names, *schema.optional_names):
        for block in range(MOST_BLOCKS):
            for suffix in ("", ".weight", ".bias"):
                name = entry.format(block) + suffix
                key = names.comfyui_name(schema, name)
                if key and prefix + key in weights:
                    found[name] = weights[prefix + key]
    return found


@pytest.mark.parametrize("name", [*MODELS, *PROJECTORS])
def test_a_block_at_a_time_they_write_what_the_converter_wrote(name):
    file, model = read_gguf(FIXTURES / f"{name}.gguf"), name.removeprefix("mmproj/")
    encoder = identify(read_gguf(FIXTURES / f"{model}.gguf"))
    schema, prefix = encoder.family, ""
    if name in PROJECTORS:
        schema = identify(file).projector
        prefix = encoder.family.mmproj_prefix(names.embedding_length(encoder.file))
    blocks = defaultdict(StoredWeights)
    for key, weight in under_gguf_names(schema, comfy_weights(model), prefix).items():
        pattern, number = names.split_block_number(key)
        blocks[pattern.partition("{}")[0], number][key] = weight
    written = {}
    for block in blocks.values():
        for step in schema.converter_steps:
            step.to_gguf(block, GGUFMetadata(file.path, file.metadata))
        written |= block
    stored = Model.fixture(name).dense()
    expected = {key: stored[key] for key in names.used_tensors(schema, file)}
    assert sorted(written) == sorted(expected)
    for key in expected:
        # exp rounds differently from one torch to another.
        tolerance = 1e-6 if key.endswith(("ssm_a", "per_dim_scale.weight")) else 0
        torch.testing.assert_close(written[key], expected[key], rtol=tolerance, atol=0, msg=key)


def test_every_step_is_listed_by_a_family_or_a_projector():
    schemas = [schema for family in FAMILIES for schema in (family, *family.projectors)]
    listed = {type(step) for schema in schemas for step in schema.converter_steps}
    assert listed == set(Step.__subclasses__())
