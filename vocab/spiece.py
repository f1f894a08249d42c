"""SentencePiece models: unigram (`t5`) and BPE (`llama`).

The `ModelProto` is written field by field. Importing its generated schema instead would clash with
the copy that transformers registers under the same name.
"""

from __future__ import annotations

import re
import struct

import numpy as np
from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from ..errors import brief, naming_lack_of_memory
from .table import Tokenizer, Vocabulary

SPACE = "\u2581".encode()
_BYTE = re.compile(rb"<0x([0-9A-Fa-f]{2})>")
_PIECE_END = struct.Struct("<BfBB").pack  # Field 2, the score, and field 3, the type.


def piece_bytes(piece: bytes, kind: int) -> bytes:
    if kind == TokenType.BYTE and (match := _BYTE.fullmatch(piece)):
        return bytes([int(match[1], 16)])
    return piece.replace(SPACE, b" ")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, value: bytes | int) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(value)


def _piece(text: bytes, score: float, kind: int) -> bytes:
    size, end = len(text), _PIECE_END(0x15, score, 0x18, kind)
    if size < 119:  # Both lengths fit one byte, as for nearly every piece.
        return b"\n%c\n%c%b%b" % (size + 9, size, text, end)
    return _field(1, _field(1, text) + end)


class SentencePiece(Tokenizer):
    def __init__(self, vocab: Vocabulary) -> None:
        self.unigram = vocab.kind == "t5"
        bos, eos = (None, 1) if self.unigram else (1, 2)
        super().__init__(vocab, not self.unigram, self.unigram, bos, eos)
        gemma = vocab.file.architecture.startswith("gemma")
        self.space_prefix = vocab.flag("add_space_prefix", not gemma)
        if not self.unigram and not vocab.flag("remove_extra_whitespaces", False):
            self.spaces = (" ", "\u2581")
        self.proto = self._proto()
        try:
            with naming_lack_of_memory(vocab.file.path):
                self.model = SentencePieceProcessor(model_proto=self.proto)
        except (RuntimeError, ValueError, OSError) as error:
            raise vocab.inconsistent(f"sentencepiece says '{brief(error)}'") from error

    def _restored(self) -> tuple[list[bytes], list[float], list[int]]:
        """The pieces as they were before llama.cpp's converter rewrote the added tokens."""
        vocab = self.vocab
        texts, types = list(vocab.tokens.raw), list(vocab.types)
        with np.errstate(all="ignore"):
            scores = vocab.per_token("scores", "f").astype(np.float32).tolist()
        while types and types[-1] == TokenType.UNUSED and texts[-1].startswith(b"[PAD"):
            del texts[-1], types[-1], scores[-1]
        if TokenType.UNKNOWN not in types:
            unknown = texts.index(b"<unk>") if b"<unk>" in texts else vocab.special("unknown")
            if unknown is None or unknown >= len(types):
                raise vocab.inconsistent("it has no token for unknown text")
            types[unknown] = TokenType.UNKNOWN
        if self.unigram:
            return texts, scores, types
        # sentencepiece never matches a control piece in text, so only the true ones stay such.
        controls = {self.bos, self.eos, vocab.special("padding")}
        for token in np.flatnonzero(
            np.isin(types, (TokenType.CONTROL, TokenType.USER_DEFINED))
        ).tolist():
            framing = texts[token] in (b"<pad>", b"<bos>", b"<eos>", b"<s>", b"</s>")
            if types[token] == TokenType.CONTROL and (framing or (token in controls and token < 4)):
                continue
            texts[token] = texts[token].replace(b" ", SPACE)
            scores[token], types[token] = 0.0, TokenType.USER_DEFINED
        return texts, scores, types

    def _proto(self) -> bytes:
        vocab = self.vocab
        texts, scores, types = self._restored()
        trainer = _field(3, 1 if self.unigram else 2)  # model_type
        trainer += _field(35, types.count(TokenType.BYTE) == 256)  # byte_fallback
        # sentencepiece finds BOS and EOS by name. A chat model's file may name its end of turn
        # as EOS, which is not the piece that the original model has.
        for number, token, usual in ((46, self.bos, b"<bos>"), (47, self.eos, b"<eos>")):
            if token is not None and token < len(types) and types[token] == TokenType.CONTROL:
                trainer += _field(number, texts[token])
            elif usual in texts:
                trainer += _field(number, usual)
        normalizer = _field(3, self.space_prefix)
        normalizer += _field(4, vocab.flag("remove_extra_whitespaces", False))
        if "tokenizer.ggml.precompiled_charsmap" in vocab.file.metadata:
            normalizer += _field(
                2, vocab.numbers("precompiled_charsmap", "iu").astype(np.uint8).tobytes()
            )
        return b"".join(
            [*map(_piece, texts, scores, types), _field(2, trainer), _field(3, normalizer)]
        )

    def _encode(self, text: str) -> list[int]:
        return self.model.encode(text)

    def _bytes(self, token: int) -> bytes:
        if self.vocab.types[token] == TokenType.UNKNOWN:
            return " \u2047 ".encode()  # As sentencepiece shows it.
        return piece_bytes(self.vocab.tokens.raw[token], self.vocab.types[token])
