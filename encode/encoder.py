"""Runs a GGUF text encoder on a list of prompts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from ..damage.finding import not_finite
from ..errors import GGUFError
from ..families.detect import IdentifiedFile
from ..quant.backends.selection import suggest_llvmlite
from ..vocab import load_tokenizer
from .model import hidden_states, load_model
from .output import Encoding
from .prompts import tokenize_prompts


def encode_prompts(
    encoder: IdentifiedFile,
    prompts: Sequence[str],
    device: torch.device,
    layer: int = -1,
    chat: bool = False,
    prompt_file: str | None = None,
) -> Iterator[Encoding]:
    """Check everything and load the model now. Each prompt then runs when its turn comes."""
    path, tokenizer = encoder.file.path, load_tokenizer(encoder.file)
    all_ids = tokenize_prompts(tokenizer, prompts, chat, prompt_file or path)
    model = load_model(encoder, device)
    layers, rows = model.config.num_hidden_layers, len(model.get_input_embeddings().weight)
    if not -layers - 1 <= layer <= layers:
        raise GGUFError(
            path, f"there is no layer {layer}", f"Choose from {-layers - 1} to {layers}."
        )
    if any(token >= rows for ids in all_ids for token in ids):
        raise tokenizer.vocab.inconsistent(f"it has ids beyond the model's {rows} embeddings")
    suggest_llvmlite(device)

    def encode(prompt: str, ids: list[int]) -> Encoding:
        states = hidden_states(model, ids, layer)
        if not states.isfinite().all():
            raise not_finite([path], "If it finds nothing, try --device cpu or another conversion.")
        return Encoding(prompt, ids, states)

    return map(encode, prompts, all_ids)
