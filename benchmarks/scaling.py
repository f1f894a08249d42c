"""How loading and tokenizing grow with ten times the input, and `inspect` beside `gguf-dump`."""

from __future__ import annotations

import argparse
import functools
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common import ROOT, import_folder, race, table

import_folder("lazygguf", ROOT, run=False)
from lazygguf.container import GGUFFile, Strings, read_gguf  # noqa: E402
from lazygguf.loader import gguf_clip_loader  # noqa: E402
from lazygguf.vocab import Tokenizer, load_tokenizer  # noqa: E402
from lazygguf.vocab.pre_tokenizers import RULES  # noqa: E402
from models import MODELS, write_model  # noqa: E402

FIXTURES = ROOT / "tests/fixtures"
SMALL = MODELS["gemma2-2b"]._replace(width=32, mlp=32, head_size=32, tokens=1000)
WORDS = ["a", "red", "Fox's", "photo,", "2024", "café", "猫", "🦙", "\n", "  ", "stone."]


def _row(name: str, times: dict[str, float]) -> list[object]:
    small, large = times.values()
    return [name, 1e3 * small, 1e3 * large, large / small]


def loading(folder: Path, repeats: int) -> Iterator[list[object]]:
    for name, field, count in (("288 tensors", "blocks", 26), ("25,600 tokens", "tokens", 25_600)):
        shapes = {f"{field}{n}.gguf": SMALL._replace(**{field: n}) for n in (count, 10 * count)}
        paths = {file: write_model(folder / file, shape, "Q8_0") for file, shape in shapes.items()}
        yield _row(
            f"Load {name}",
            race({k: functools.partial(gguf_clip_loader, p) for k, p in paths.items()}, repeats),
        )


def _strings(items: list[str]) -> Strings:
    stored = (np.uint64(len(data)).tobytes() + data for data in map(str.encode, items))
    return Strings(b"".join(stored), len(items))


def _tokenizer(kind: str, **lists: list[str]) -> Tokenizer:
    metadata = {f"tokenizer.ggml.{key}": _strings(items) for key, items in lists.items()}
    return load_tokenizer(GGUFFile(kind, {"tokenizer.ggml.model": kind, **metadata}, {}))


def _rwkv() -> Tokenizer:
    tokens = (*(bytes([byte]) for byte in range(256)), *map(str.encode, WORDS))
    return _tokenizer("rwkv", tokens=[repr(data)[2:-1] for data in tokens])


def _gemma4() -> Tokenizer:
    words = ["\u2581" + word.replace(" ", "\u2581") for word in WORDS]
    starts = sorted({word[:n] for word in words for n in range(2, len(word) + 1)}, key=len)
    merges = [f"{start[:-1]} {start[-1]}" for start in starts]
    return _tokenizer("gemma4", tokens=[*sorted(set("".join(words))), *starts], merges=merges)


def tokenizing(repeats: int) -> Iterator[list[object]]:
    text = " ".join(random.Random(0).choices(WORDS, k=250_000)).encode()
    texts = {str(size): text[:size].decode(errors="ignore") for size in (100_000, 1_000_000)}

    def timed(tokenizer: Tokenizer) -> dict[str, float]:
        return race(
            {size: functools.partial(tokenizer.encode, text) for size, text in texts.items()},
            repeats,
        )

    for kind, fixture in (("llama", "gemma2"), ("t5", "umt5")):
        tokenizer = load_tokenizer(read_gguf(FIXTURES / f"{fixture}.gguf"))
        yield _row(f"Tokenize 100 kB, {kind}", timed(tokenizer))
    for kind, tokenizer in (("gemma4", _gemma4()), ("rwkv", _rwkv())):
        yield _row(f"Tokenize 100 kB, {kind}", timed(tokenizer))
    file, found = read_gguf(FIXTURES / "qwen2.gguf"), {}
    for name in {rules: name for name, rules in reversed(RULES.items())}.values():
        file.metadata["tokenizer.ggml.pre"] = name
        found[name] = _row(
            f"Tokenize 100 kB, gpt2 (worst rules: {name})", timed(load_tokenizer(file))
        )
    yield max(found.values(), key=lambda row: row[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table(
            "Growth",
            ["", "ms", "Ten times that, ms", "Ratio"],
            [*loading(folder, repeats), *tokenizing(repeats)],
        )
        commands = {
            "lazygguf inspect": [ROOT / "tests/support/pack.py", "inspect"],
            "gguf-dump": ["-m", "gguf.scripts.gguf_dump"],
        }
        run = functools.partial(subprocess.run, check=True, capture_output=True)
        file = folder / "tokens256000.gguf"
        times = race(
            {k: functools.partial(run, [sys.executable, *c, file]) for k, c in commands.items()},
            repeats,
        )
        table(
            "A file with 256,000 tokens, starting Python included", ["", "s"], list(times.items())
        )


if __name__ == "__main__":
    main()
