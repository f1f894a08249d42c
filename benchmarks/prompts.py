"""A short prompt through CLIP Text Encode, for the models that pad it to 512 tokens."""

from __future__ import annotations

import argparse
import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

import contenders
from common import ROOT, import_folder, memory, table
from contenders import medians, timed

# Each model's encoder, and the loader's type.
USES = {"wan": ("umt5-xxl", "wan"), "klein": ("qwen3-4b", "flux2")}
TOKENS = 40
PROMPT = (
    "A red fox asleep on a mossy stone in the first light of morning, mist drifting between the "
    "birches behind it, dew on its fur, seen from low in the grass as the camera slowly draws "
    "nearer, with a shallow depth of field and soft warm colours."
)


def _without_padding(tokens: dict[str, Any]) -> dict[str, Any]:
    ((key, (row,)),) = tokens.items()
    return {key: [[entry for entry in row if entry != row[-1]]]}


def _prompt_of_length(clip: Any) -> str:
    """Return the longest start of PROMPT that has at most TOKENS, with the model's template."""

    def length(text: str) -> int:
        ((row,),) = _without_padding(clip.tokenize(text)).values()
        return len(row)

    starts = (PROMPT[:end] for end in reversed(range(len(PROMPT))))
    return next(text for text in starts if length(text) <= TOKENS)


def worker(args: argparse.Namespace) -> None:
    load = contenders.loader(args)
    import torch

    node = importlib.import_module("nodes").CLIPTextEncode()
    with torch.inference_mode():
        idle, clip = memory("VmRSS"), load()
        text = _prompt_of_length(clip)
        first, (conditioning,) = timed(lambda: node.encode(clip, text))
        peak = (memory("VmHWM") - idle) / 1e9 or None
        again = unpadded = None
        if args.worker != "ComfyUI-GGUF" or args.device == "gpu":  # It compiles nothing.
            again = timed(lambda: node.encode(clip, text))[0]
        if args.worker == "lazygguf":
            tokens = _without_padding(clip.tokenize(text))
            unpadded = timed(lambda: clip.encode_from_tokens(tokens))[0]
    states = conditioning[0][0][0, :, :8].flatten().tolist()
    print(json.dumps([first, again, unpadded, peak, states]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    contenders.add_arguments(parser)
    parser.add_argument("--model", default="wan", choices=USES)
    args = parser.parse_args()
    if args.worker:
        return worker(args)
    import_folder("lazygguf", ROOT, run=False)
    from models import MODELS, write_model

    encoder, loader_type = USES[args.model]
    runs: dict[str, list[list[Any]]] = {
        "lazygguf": [],
        **({"ComfyUI-GGUF": []} if args.peer else {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        file = args.file or write_model(Path(folder, "model.gguf"), MODELS[encoder], args.quant)
        size = file.stat().st_size / 1e9
        for _ in range(args.repeats):
            for name, found in runs.items():
                found.append(contenders.run_worker(name, file, loader_type))

    def row(name: str) -> list[object]:
        *columns, states = zip(*runs[name], strict=True)
        difference = contenders.relative_error(states[0], runs["lazygguf"][0][-1])
        return [name, *medians(columns), difference]

    title = f"{args.model}: {encoder}, {args.quant}, {size:.2f} GB, on the {args.device}"
    columns = ["", "First encode, s", "Next, s", "Unpadded, s", "Peak RAM, GB", "Difference"]
    table(title, columns, map(row, runs))


if __name__ == "__main__":
    main()
