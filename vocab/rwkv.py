"""RWKV's World tokenizer, as `llm_tokenizer_rwkv_session`: the longest token that matches wins."""

from __future__ import annotations

import re

from gguf import TokenType

from ..errors import GGUFError
from .vocabulary import Tokenizer, Vocabulary

# Tokens are stored as the inside of a Python bytes literal. See `llama_unescape_rwkv_token`.
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_NAMED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else _NAMED.get(match[2], match[2])


class RWKV(Tokenizer):
    def __init__(self, vocab: Vocabulary) -> None:
        super().__init__(vocab, False, False)
        self.tokens = [_ESCAPE.sub(_unescape, token) for token in vocab.tokens.raw]
        self.ids = {
            data: token
            for token, data in enumerate(self.tokens)
            if vocab.types[token] not in (TokenType.CONTROL, TokenType.UNUSED)
        }
        lengths: dict[bytes, set[int]] = {}
        for data in self.ids:
            lengths.setdefault(data[:2], {1}).add(max(len(data), 1))
        # By their first two bytes, the lengths that tokens have, longest first.
        self.lengths = {start: sorted(found, reverse=True) for start, found in lengths.items()}

    def _encode(self, text: str) -> list[int]:
        data, at, ids = text.encode(), 0, []
        while at < len(data):
            for length in self.lengths.get(data[at : at + 2], (1,)):
                if (token := self.ids.get(data[at : at + length])) is not None:
                    break
            else:
                raise GGUFError(
                    self.vocab.file.path, f"the tokenizer lacks the byte {data[at]:#04x}"
                )
            ids.append(token)
            at += len(self.tokens[token])
        return ids

    def _bytes(self, token: int) -> bytes:
        return self.tokens[token]
