"""Real tokenizers as vocabulary-only GGUF files, stored as llama.cpp's converter stores them."""

import json
import random

from gguf import GGUFValueType as Value
from gguf import TokenType

from .files import Model


def vocabulary(kind, tokens, types, **more):
    fields = {"model": kind, "tokens": tokens, "token_type": list(map(int, types)), **more}
    return Model("test", {f"tokenizer.ggml.{key}": value for key, value in fields.items()})


def from_unigram(path):
    from transformers.convert_slow_tokenizer import import_protobuf

    proto = import_protobuf().ModelProto.FromString(path.read_bytes())
    padding, normalizer = range(len(proto.pieces), len(proto.pieces) + 128), proto.normalizer_spec
    return vocabulary(
        "t5",
        [piece.piece for piece in proto.pieces] + [f"[PAD{i}]" for i in padding],
        [piece.type for piece in proto.pieces] + [TokenType.UNUSED for _ in padding],
        scores=[piece.score for piece in proto.pieces] + [-10000.0 for _ in padding],
        add_space_prefix=normalizer.add_dummy_prefix,
        remove_extra_whitespaces=normalizer.remove_extra_whitespaces,
        precompiled_charsmap=(normalizer.precompiled_charsmap, Value.ARRAY),
        eos_token_id=1,
    )


def from_tokenizer(tokenizer, pre_tokenizer):
    document = json.loads(tokenizer.to_str())
    added = {
        t["id"]: TokenType.CONTROL if t["special"] else TokenType.USER_DEFINED
        for t in document["added_tokens"]
    }
    ids = range(tokenizer.get_vocab_size())
    merges = [" ".join(pair) for pair in document["model"]["merges"]]
    types = [added.get(i, TokenType.NORMAL) for i in ids]
    return vocabulary(
        "gpt2", list(map(tokenizer.id_to_token, ids)), types, merges=merges, pre=pre_tokenizer
    )


_BITS = [
    *[
        " ",
        "  ",
        "   ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\xa0",
        "\u3000",
        "\u200b",
        "'s",
        "'LL",
        "a",
        "the",
        " cat",
        "Hello",
        "WORLD",
        "CamelCase",
        "1",
        "2024",
        "3.14159",
        "...",
        "!?",
        "/",
        "$",
    ],
    *[
        "ｆｕｌｌ，",
        "ﬁ①",
        "e\u0301",
        "é",
        "猫が",
        "한국어",
        "नमस्ते",
        "Привет",
        "😶‍🌫️",
        "🦙",
        "\x00",
        "\x7f",
        "\x85",
    ],
]
_RANGES = [(0x20, 0x7F), (0x80, 0x800), (0x800, 0xD800), (0xE000, 0x110000)]


def random_texts(count=300, more=()):
    rng = random.Random(0)

    def bit():
        return (
            rng.choice([*_BITS, *more])
            if rng.random() < 0.75
            else chr(rng.randrange(*rng.choice(_RANGES)))
        )

    return ["".join(bit() for _ in range(rng.randrange(16))) for _ in range(count)]
