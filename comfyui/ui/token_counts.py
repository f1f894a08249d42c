"""Tokenize (GGUF): a file's tokens, or those that a loaded text encoder really gets."""

from __future__ import annotations

import itertools
import re
from typing import Any, NamedTuple

import comfy.sd
import comfy.sd1_clip

from ...reports import tokens
from ...vocab import Tokenizer
from .. import host

_PROMPT_SYNTAX = re.compile(r"\(.*\)|embedding:", re.DOTALL)


class _EncoderInput(NamedTuple):
    """What one of a CLIP's encoders gets, without padding. An embedding's tokens are vectors."""

    name: str
    tokenizer: comfy.sd1_clip.SDTokenizer
    tokens: list[Any]


def _without_padding(row: list[Any], tokenizer: comfy.sd1_clip.SDTokenizer) -> list[Any]:
    def is_padding(token: object) -> bool:
        return isinstance(token, int) and token == tokenizer.pad_token

    if getattr(tokenizer, "pad_left", False):
        return list(itertools.dropwhile(is_padding, row))
    end = len(list(itertools.dropwhile(is_padding, reversed(row))))
    # CLIP-L pads with its end token, the first of which counts.
    return row[: end + (tokenizer.pad_token == tokenizer.end_token)]


def _encode(clip: comfy.sd.CLIP, prompt: str) -> list[_EncoderInput]:
    """Return the tokens that each of a CLIP's encoders gets for `prompt`.

    The widest encoder comes first. Beside CLIP, that is the language model.
    """
    found = []
    for name, rows in clip.tokenize(prompt).items():
        for attribute in (name, f"clip_{name}"):
            tokenizer = getattr(clip.tokenizer, attribute, None)
            if isinstance(tokenizer, comfy.sd1_clip.SDTokenizer):
                kept = (_without_padding([pair[0] for pair in row], tokenizer) for row in rows)
                title = attribute if name in ("l", "g", "h") else name  # CLIP's are one letter.
                found.append(_EncoderInput(title, tokenizer, list(itertools.chain(*kept))))
    return sorted(found, key=lambda each: -each.tokenizer.embedding_size)


def _has_the_same_tokens(tokenizer: Tokenizer, encoded: _EncoderInput) -> bool:
    pieces, theirs = tokenizer.vocab.tokens, encoded.tokenizer.inv_vocab
    if not all(isinstance(token, int) and token < len(pieces) for token in encoded.tokens):
        return False
    return all(pieces[token] == theirs.get(token) for token in encoded.tokens)


def report_on_tokens(
    path: str, prompt: str, add_special: bool, clip: comfy.sd.CLIP | None
) -> tuple[str, int]:
    """Return the text that the node shows, and the number of tokens."""
    tokenizer = tokens.read_tokenizer(path)
    ids = tokenizer.encode(prompt, add_special)
    count, heading = len(ids), [tokens.count_text(len(ids))]
    if encoded := host.REPORTS.attempt(_encode, clip, prompt) if clip else []:
        count = len(encoded[0].tokens)
        heading = [f"{tokens.count_text(len(each.tokens))} reach {each.name}" for each in encoded]
        if same := next((each for each in encoded if _has_the_same_tokens(tokenizer, each)), None):
            ids = same.tokens
        else:
            heading.append(f"The file's own tokenizer makes {tokens.count_text(len(ids))}:")
    elif clip:
        heading.append("That is the file's own count: this encoder's tokenizer is of a new kind.")
    elif _PROMPT_SYNTAX.search(prompt):
        heading.append("Weights and embeddings count as text. Connect clip for the real count.")
    return tokens.tokens_as_text(
        tokens.describe_tokens(tokenizer, prompt, ids), "\n".join(heading)
    ), count
