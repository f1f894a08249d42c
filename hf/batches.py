"""Prompts as token ids, and in batches of like length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import GGUFError
from ..vocab import Tokenizer
from ..vocab.chat import as_user_turn

# Attention needs memory for the square of this.
MAX_TOKENS = 8192


def token_ids(tokenizer: Tokenizer, prompt: str, chat: bool) -> list[int]:
    return tokenizer.encode(as_user_turn(tokenizer, prompt) if chat else prompt)


def tokenize_prompts(
    tokenizer: Tokenizer, prompts: Sequence[str], chat: bool, source: str
) -> list[list[int]]:
    """Return each prompt's ids, or refuse an empty or overlong one as a fault of `source`."""
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        ids = token_ids(tokenizer, prompt, chat)
        if not 0 < len(ids) <= MAX_TOKENS:
            found = f"prompt {number} has {len(ids)} tokens"
            raise GGUFError(source, found, f"encode takes 1 to {MAX_TOKENS}.")
        encoded.append(ids)
    return encoded


def require_embeddings(tokenizer: Tokenizer, all_ids: Sequence[Sequence[int]], rows: int) -> None:
    if any(token >= rows for ids in all_ids for token in ids):
        raise tokenizer.vocab.inconsistent(f"it has ids beyond the model's {rows} embeddings")


class Batch(NamedTuple):
    """Prompts padded on the right. `mask` is True for their tokens."""

    ids: Tensor
    mask: Tensor

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]]) -> Batch:
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True)
        return cls(ids, torch.arange(ids.shape[1]) < torch.tensor([[len(p)] for p in prompts]))


def batch_tokens(device: torch.device) -> int:
    """Return the most tokens for one batch, with its padding.

    A CPU slows down once a batch leaves its cache.
    """
    return 512 if device.type == "cpu" else 2048


def by_length(lengths: Sequence[int], tokens: int, most: int | None = None) -> Iterator[list[int]]:
    """Group the positions in `lengths`, shortest first, into at most `tokens` when padded.

    If whole groups are taken out, the rest is grouped as before. A rerun relies on that.
    """
    group: list[int] = []
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        if group and (len(group) == most or (len(group) + 1) * lengths[at] > tokens):
            yield group
            group = []
        group.append(at)
    if group:
        yield group
