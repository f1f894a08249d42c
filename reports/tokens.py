"""The tokens that a file's tokenizer makes of a prompt, for people to read."""

from __future__ import annotations

from typing import NamedTuple

from ..container import read_gguf
from ..errors import GGUFError, StrPath, printable, some
from ..families.detect import FileKind, identify
from ..vocab import Tokenizer, load_tokenizer


class Tokens(NamedTuple):
    """The tokens of one prompt. `tokenize --json` prints these fields.

    pieces: each token as the file spells it.
    texts: what each stands for.
    lost: the characters of the prompt that the vocabulary lacks.
    """

    ids: list[int]
    pieces: list[str]
    texts: list[str]
    lost: list[str]


def read_tokenizer(path: StrPath) -> Tokenizer:
    """Load a file's tokenizer. If it has none, the error says what the file is."""
    file = read_gguf(path)
    if "tokenizer.ggml.tokens" not in file.metadata:
        kind = identify(file).kind
        if kind not in (FileKind.ENCODER, FileKind.UNKNOWN):
            found = f"it has no tokenizer, because it is a {kind.value}"
            raise GGUFError(path, found, "Choose the text encoder's file.")
    return load_tokenizer(file)


def describe_tokens(tokenizer: Tokenizer, prompt: str, ids: list[int]) -> Tokens:
    lost = tokenizer.lost_characters(prompt)
    return Tokens(ids, tokenizer.pieces(ids), tokenizer.texts(ids), lost)


def count_text(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"


def token_line(token: int, text: str) -> str:
    return f"{token:>7}  '{printable(text)}'"


def tokens_as_text(tokens: Tokens, heading: str | None = None) -> str:
    lines = [heading or count_text(len(tokens.ids))]
    if tokens.lost:
        lost = some(tokens.lost, 20)
        lines.append(f"Lost to <unk>, so the model cannot read them: {lost}")
    for token, piece, text in zip(tokens.ids, tokens.pieces, tokens.texts, strict=True):
        # SentencePiece's pieces are readable as they are, and show where their spaces stand.
        shown = piece if piece.replace("\u2581", " ") == text else text
        lines.append(token_line(token, shown))
    return "\n".join(lines)
