"""Tokenize (GGUF): a file's tokens, or those that a loaded text encoder really gets."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import comfy.sd
import comfy.sd1_clip

from ...errors import GGUFError, some
from ...reports import tokens
from ...vocab.bpe import token_bytes
from ...vocab.vocabulary import with_bytes_spelled
from .. import host

_PROMPT_SYNTAX = re.compile(r"\(.*\)|embedding:|\{.*\}|//|/\*", re.DOTALL)
_UNKNOWN_PIECES = ("<unk>", "[UNK]")
_OF_A_NEW_KIND = "this encoder's tokenizer is of a new kind"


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


def _lost_characters(encoded: _EncoderInput, prompt: str) -> list[str]:
    """List the prompt's characters that this encoder's tokenizer turns into its unknown token."""

    def has_unknown(ids: list[Any]) -> bool:
        pieces = encoded.tokenizer.inv_vocab
        return any(isinstance(each, int) and pieces.get(each) in _UNKNOWN_PIECES for each in ids)

    characters = dict.fromkeys(prompt) if has_unknown(encoded.tokens) else {}
    return [c for c in characters if has_unknown(encoded.tokenizer.tokenizer(c)["input_ids"])]


def _token_lines(encoded: _EncoderInput) -> Iterator[str]:
    pieces = encoded.tokenizer.inv_vocab
    known = pieces.values()
    is_byte_level = "\u0120" in known and "\u2581" not in known  # GPT-2's space, SentencePiece's.
    for token in encoded.tokens:
        if not isinstance(token, int):
            yield f"{'':>7}  an embedding's vector"
            continue
        piece = pieces.get(token, "")
        text = with_bytes_spelled(token_bytes(piece)) if is_byte_level else piece
        yield tokens.token_line(token, text)


def _report_on_encoders(clip: comfy.sd.CLIP, prompt: str) -> tuple[str, int] | None:
    if not (encoded := _encode(clip, prompt)):
        return None
    lines = [f"{tokens.count_text(len(each.tokens))} reach {each.name}" for each in encoded]
    for each in encoded:
        if lost := _lost_characters(each, prompt):
            lines.append(f"Lost to <unk>, so {each.name} cannot read them: {some(lost, 20)}")
    return "\n".join([*lines, *_token_lines(encoded[0])]), len(encoded[0].tokens)


def report_on_encoders(clip: comfy.sd.CLIP, prompt: str) -> tuple[str, int] | None:
    """Return the node's text and count for a CLIP, or None if its tokenizer is of a new kind."""
    return host.REPORTS.attempt(_report_on_encoders, clip, prompt)


def no_tokenizer(title: str, has_clip: bool) -> GGUFError:
    if has_clip:
        return GGUFError(title, _OF_A_NEW_KIND, "Choose its GGUF file in gguf_name.")
    return GGUFError(title, "it has no tokenizer", "Choose a file in gguf_name, or connect clip.")


def report_on_file(path: str, prompt: str, add_special: bool, has_clip: bool) -> tuple[str, int]:
    """Return the node's text and count for a file's tokenizer."""
    tokenizer = tokens.read_tokenizer(path)
    ids = tokenizer.encode(prompt, add_special)
    heading = [tokens.count_text(len(ids))]
    if has_clip:
        heading.append(f"That is the file's own count: {_OF_A_NEW_KIND}.")
    elif _PROMPT_SYNTAX.search(prompt):
        heading.append(
            "Weights, embeddings, choices and comments count as text. "
            "Connect clip for the real count."
        )
    described = tokens.describe_tokens(tokenizer, prompt, ids)
    return tokens.tokens_as_text(described, "\n".join(heading)), len(ids)
