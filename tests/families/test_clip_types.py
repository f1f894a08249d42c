"""What is advised of an encoder at a size that no model uses."""

import pytest

from lazygguf.families import FAMILIES
from lazygguf.families.clip_types import size_advice


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("Gemma 3", "Use Gemma 3 4B or Gemma 3 12B."),
        ("Gemma 4", "Use Gemma 4 E2B, E4B, 12B, 31B."),
        ("Qwen3.5", "Use Qwen3.5 0.8B to 27B."),
    ],
)
def test_each_size_is_named_once(name, advice):
    (family,) = (family for family in FAMILIES if family.name == name)
    assert size_advice(family) == advice
