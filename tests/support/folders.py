"""Reads a folder of `encode --output-dir` as docs/encoding.md says to, without lazygguf."""

import itertools
import json

from safetensors import safe_open

WORDS = ["red", "fox", "blue", "stone", "small", "river", "cat", "night"]


def captions(count):
    """No two are alike, and their lengths vary."""
    triples = itertools.islice(itertools.product(WORDS, repeat=3), count)
    return [" ".join([*words, *WORDS[: number % 7]]) for number, words in enumerate(triples)]


def index_of(folder):
    return [json.loads(line) for line in (folder / "index.jsonl").read_text().splitlines()]


def encodings_in(folder):
    """By prompt, and then by the tensor's name."""
    found = {}
    for line in index_of(folder):
        with safe_open(folder / line["shard"], "pt") as shard:
            names = (key.rpartition(".") for key in shard.keys())  # noqa: SIM118
            found[line["prompt"]] = {
                name: shard.get_tensor(f"{name}.{number}").clone()
                for name, _, number in names
                if int(number) == line["number"]
            }
    return found


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def shards_in(folder):
    return sorted(folder.glob("shard-*"))
