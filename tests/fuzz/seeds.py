"""Small valid files for the fuzzer to start from, so that most mutations land in a header."""

import numpy as np

from support.damage import DAMAGED
from support.files import Model
from support.originals import FIXTURES
from support.vocabularies import vocabulary


def write_seeds(folder):
    for path in FIXTURES.glob("**/*.gguf"):
        name = path.relative_to(FIXTURES).with_suffix("").as_posix()
        model = Model.fixture(name).without(r"tokenizer|blk\.[1-9]")
        model.tensors = {
            key: np.ones((1,) * value.ndim, "f") for key, value in model.tensors.items()
        }
        model.write(folder / name.replace("/", "-"), alignment=4)
    Model.fixture("umt5").without("^(?!tokenizer)").write(folder / "unigram")
    tokens, types = (
        ["<unk>", "<s>", "</s>", "a", "▁", "▁a", "Ġ", "Ġa", "\\x20", "  ", "[PAD9]"],
        [2, 3, 3, *[1] * 6, 4, 5],
    )
    more = dict(
        scores=[-1.0] * 11, merges=["▁ a", "Ġ a"], pre="qwen2", bos_token_id=1, add_bos_token=True
    )
    for kind in ("llama", "t5", "gpt2", "gemma4", "rwkv"):
        vocabulary(kind, tokens, types, **more).write(folder / f"vocabulary-{kind}")
    for name, (data, _) in DAMAGED.items():
        (folder / name).write_bytes(data[:2000])
