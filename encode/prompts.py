"""Prompts, from a file and to token ids."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..errors import GGUFError
from ..vocab import Tokenizer
from ..vocab.chat import as_user_turn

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
    return prompts_in(text)


def prompts_in(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def tokenize_prompts(
    tokenizer: Tokenizer, prompts: Sequence[str], chat: bool, source: str
) -> list[list[int]]:
    """`source` is the file that an error names."""
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        ids = tokenizer.encode(as_user_turn(tokenizer, prompt) if chat else prompt)
        if not 0 < len(ids) <= MAX_TOKENS:
            found = f"prompt {number} has {len(ids)} tokens"
            raise GGUFError(source, found, f"encode takes 1 to {MAX_TOKENS}.")
        encoded.append(ids)
    return encoded
