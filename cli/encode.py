"""`lazygguf encode`."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

import torch
from safetensors.torch import save_file
from tqdm import tqdm

from ..container import is_gguf_name, read_gguf
from ..encode.model import hidden_states, load_model, supported_family
from ..errors import GGUFError, printable
from ..vocab import load_tokenizer
from ..vocab.chat import as_user_turn
from .common import device_named, replacing

FORMAT_VERSION = "1"

# Attention needs memory for the square of this.
MAX_TOKENS = 8192


def read_prompts(path: str) -> list[str]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise GGUFError(
            path, f"this is not UTF-8 text (byte {error.start})", "Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise GGUFError(path, "this is not UTF-8 text (it has zero bytes)", "Save it as UTF-8.")
    return [line.strip() for line in text.split("\n") if line.strip()]


def run(args: argparse.Namespace) -> None:
    file, device = read_gguf(args.file), device_named(args.device)
    supported_family(file)
    prompts = args.prompt + (read_prompts(args.prompt_file) if args.prompt_file else [])
    if not prompts:
        raise GGUFError(
            args.prompt_file or args.file,
            "there is no prompt to encode",
            "Give one, or --prompt-file.",
        )
    inputs = filter(None, (args.file, args.prompt_file))
    if is_gguf_name(args.output) or (
        os.path.exists(args.output) and any(os.path.samefile(args.output, p) for p in inputs)
    ):
        raise GGUFError(
            args.output, "the output would replace an input or a model", "End -o with .safetensors."
        )
    tokenizer = load_tokenizer(file)
    encoded = [tokenizer.encode(as_user_turn(tokenizer, p) if args.chat else p) for p in prompts]
    for number, ids in enumerate(encoded, 1):
        if not 0 < len(ids) <= MAX_TOKENS:
            found = f"prompt {number} has {len(ids)} tokens"
            raise GGUFError(
                args.prompt_file or args.file, found, f"encode takes 1 to {MAX_TOKENS}."
            )
    model = load_model(file, device)
    layers, rows = model.config.num_hidden_layers, len(model.get_input_embeddings().weight)
    if not -layers - 1 <= args.layer <= layers:
        raise GGUFError(
            args.file, f"there is no layer {args.layer}", f"Choose from {-layers - 1} to {layers}."
        )
    if max(map(max, encoded)) >= rows:
        raise tokenizer.vocab.inconsistent(f"it has ids beyond the model's {rows} embeddings")
    with replacing(args.output) as partial:
        tensors = {}
        for number, ids in enumerate(tqdm(encoded, "Encoding", unit="prompt", disable=None)):
            tensors[f"hidden_states.{number}"] = hidden_states(model, ids, args.layer).contiguous()
            tensors[f"input_ids.{number}"] = torch.tensor(ids)
        about = {
            "model": printable(os.path.basename(file.path)),
            "layer": str(args.layer),
            "prompts": json.dumps(prompts),
        }
        save_file(
            tensors,
            partial,
            {"lazygguf.encoding": FORMAT_VERSION, "chat": json.dumps(args.chat), **about},
        )
    print(f"Wrote {len(prompts)} encoding{'s' * (len(prompts) != 1)} to {printable(args.output)}")
