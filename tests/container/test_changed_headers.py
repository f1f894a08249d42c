"""A short, seeded run of the fuzzer's target, which here goes on to load the weights too."""

import contextlib
import os
import random

import pytest

from fuzz.target import exercise
from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from support import marks
from support.originals import FIXTURES, projector_of

ROUNDS = int(os.environ.get("LAZYGGUF_MUTATIONS", "25"))
NAMES = ["umt5", "llama", "mistral", "qwen3.5", "gemma3", "gemma4", "gpt-oss"]


@pytest.mark.parametrize("name", marks.everyday(NAMES, ["umt5", "gemma3"]))
@pytest.mark.parametrize("part", ["metadata", "tensors", "projector"])
def test_a_changed_header_gives_a_load_or_our_own_error(name, part, tmp_path):
    encoder = FIXTURES / f"{name}.gguf"
    source = projector_of(name) if part == "projector" else encoder
    source, rng, refused = source or encoder, random.Random(0), 0
    whole, tensors = source.read_bytes(), list(read_gguf(source).tensors.values())
    table = whole.index(tensors[0].name.encode())
    for number in range(ROUNDS):
        data, path = bytearray(whole), tmp_path / f"{number}.gguf"
        if part == "metadata":
            data[rng.randrange(rng.choice((1200, table)))] = rng.choice(
                (0, 1, 2, 255, rng.randrange(256))
            )
        else:  # A smaller axis leaves a valid container with a misshapen weight.
            tensor = rng.choice(tensors)
            after = (
                whole.index(len(tensor.name).to_bytes(8, "little") + tensor.name.encode())
                + 8
                + len(tensor.name)
            )
            at = after + 4 + 8 * rng.randrange(len(tensor.shape))
            data[at] = rng.randrange(data[at] + 1)
        path.write_bytes(data)
        exercise(path)
        refused += 1
        with contextlib.suppress(GGUFError):
            gguf_clip_loader(*((path, None) if source == encoder else (encoder, path)))
            refused -= 1
        path.unlink()
    assert part != "tensors" or refused > ROUNDS / 4
