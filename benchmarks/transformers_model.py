"""Private memory and time of `from_gguf`, beside transformers' own GGUF loading. Linux only."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from common import ROOT, import_folder, memory, table

LOADERS = ("from_gguf", "transformers")


def measure(path: Path, loader: str) -> list[float]:
    """Load a model and its tokenizer and encode 40 tokens, once the code is imported."""
    import_folder("lazygguf", ROOT)
    import torch
    import transformers

    from lazygguf.container import read_gguf
    from lazygguf.families.detect import identify
    from lazygguf.hf import from_gguf
    from lazygguf.hf.config import supported_family

    model_class = getattr(transformers, supported_family(identify(read_gguf(path))).hf_class or "")
    auto_tokenizer = transformers.AutoTokenizer
    before, start = memory("RssAnon"), time.perf_counter()
    if loader == "from_gguf":
        model, tokenizer = from_gguf(path)
    else:
        model = model_class.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
        tokenizer = auto_tokenizer.from_pretrained(path.parent, gguf_file=path.name)
    seconds, loaded = time.perf_counter() - start, memory("RssAnon")
    with torch.no_grad():
        model(tokenizer("a red fox " * 13, return_tensors="pt")["input_ids"])
    return [seconds, (loaded - before) / 1e6, (memory("RssAnon") - before) / 1e6]


def rows(paths: list[Path], repeats: int) -> Iterator[list[object]]:
    for path in paths:
        for loader in LOADERS:
            command = [sys.executable, __file__, str(path.resolve()), "--worker", loader]
            runs = [json.loads(subprocess.check_output(command)) for _ in range(repeats)]
            medians = map(statistics.median, zip(*runs, strict=True))
            yield [path.name, path.stat().st_size / 1e6, loader, *medians]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="llama.cpp files of text encoders")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", choices=LOADERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args.files[0], args.worker)))
        return
    columns = ["File", "Size, MB", "Loader", "Load, s", "Private, MB", "After an encode, MB"]
    table("A model and its tokenizer", columns, rows(args.files, args.repeats))


if __name__ == "__main__":
    main()
