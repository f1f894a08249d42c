"""SentencePiece models: unigram (`t5`) and BPE (`llama`).

llama.cpp runs them in `llm_tokenizer_ugm_session` and `llm_tokenizer_spm_session`. Here the model
is rebuilt for sentencepiece itself, which is also the form in which ComfyUI wants it.

The `ModelProto` is read and written field by field. Importing its generated schema instead would
clash with the copy that transformers registers under the same name.
"""

from __future__ import annotations

import functools
import io
import itertools
import re
from typing import Any

import numpy as np
from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from ..errors import brief, naming_lack_of_memory
from .vocabulary import Tokenizer, Vocabulary

SPACE = "\u2581".encode()
_BYTE = re.compile(rb"<0x([0-9A-Fa-f]{2})>")

# Protobuf's wire types, which follow a field's number in its tag.
_VARINT, _LENGTH_DELIMITED, _FIXED32 = 0, 2, 5

# These are the numbers of the fields in sentencepiece_model.proto, one line for each message.
PIECES, TRAINER_SPEC, NORMALIZER_SPEC = 1, 2, 3
PIECE_TEXT, PIECE_SCORE, PIECE_TYPE = 1, 2, 3
MODEL_TYPE, BYTE_FALLBACK, BOS_PIECE, EOS_PIECE = 3, 35, 46, 47
PRECOMPILED_CHARSMAP, ADD_DUMMY_PREFIX, REMOVE_EXTRA_WHITESPACES = 2, 3, 4
UNIGRAM_MODEL, BPE_MODEL = 1, 2


def piece_bytes(piece: bytes, kind: int) -> bytes:
    if kind == TokenType.BYTE and (match := _BYTE.fullmatch(piece)):
        return bytes([int(match[1], 16)])
    return piece.replace(SPACE, b" ")


def _varint(value: int) -> bytes:
    """Encode a varint: seven bits to a byte, lowest first. The top bit says that more follow."""
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + _varint(value >> 7)


def _tag(number: int, wire_type: int) -> bytes:
    return _varint(number << 3 | wire_type)


def _field(number: int, value: bytes | int) -> bytes:
    if isinstance(value, bytes):
        return _tag(number, _LENGTH_DELIMITED) + _varint(len(value)) + value
    return _tag(number, _VARINT) + _varint(value)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the value of the varint at this position, and where it ends."""
    value = shift = 0
    while data[at] & 128:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if shift > 63:
            raise ValueError("it is no SentencePiece model")
    return value | data[at] << shift, at + 1


def read_message(data: bytes) -> dict[int, list[Any]]:
    """Parse a message into the values of each field number. All but varints stay bytes."""
    fields: dict[int, list[Any]] = {}
    at = 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        value: int | bytes
        if tag & 7 == _VARINT:
            value, at = _read_varint(data, at)
        else:
            length, at = (4, at) if tag & 7 == _FIXED32 else _read_varint(data, at)
            value, at = data[at : at + length], at + length
        fields.setdefault(tag >> 3, []).append(value)
    return fields


# What follows the text in an entry of `pieces`.
_PIECE_TAIL = np.dtype([("score_tag", "S1"), ("score", "<f4"), ("type_tag", "S1"), ("type", "u1")])


def _piece_head(length: int) -> bytes:
    """Return the bytes that precede a text of this length in an entry of `pieces`."""
    before_text = _tag(PIECE_TEXT, _LENGTH_DELIMITED) + _varint(length)
    size = len(before_text) + length + _PIECE_TAIL.itemsize
    return _tag(PIECES, _LENGTH_DELIMITED) + _varint(size) + before_text


def _pieces(texts: list[bytes], scores: list[float], types: list[int]) -> bytes:
    """Encode the `pieces` field. There are up to 260,000, so no Python function runs for each."""
    tails = np.empty(len(texts), _PIECE_TAIL)
    tails["score_tag"], tails["score"] = _tag(PIECE_SCORE, _FIXED32), scores
    tails["type_tag"], tails["type"] = _tag(PIECE_TYPE, _VARINT), types
    heads = map(functools.cache(_piece_head), map(len, texts))
    entries = zip(heads, texts, tails.view(f"V{tails.itemsize}").tolist(), strict=True)
    pieces = io.BytesIO()
    pieces.writelines(itertools.chain.from_iterable(entries))
    return pieces.getvalue()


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

    def pieces_as_trained(self) -> tuple[list[bytes], list[float], list[int]]:
        """Return the pieces as they were before the converter's `_create_vocab_sentencepiece`."""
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
        # Ollama's converter calls user-defined pieces normal. They keep their score of +0, where
        # the merges of a BPE model count down from -0.
        kinds = np.array(types)
        is_unscored = (kinds == TokenType.NORMAL) & (np.float32(scores).view(np.uint32) == 0)
        if vocab.file.architecture.startswith("gemma") and 1 < is_unscored.sum() < len(types) / 4:
            kinds[is_unscored] = TokenType.USER_DEFINED
            types = kinds.tolist()
        # sentencepiece never matches a control piece in text, so only the true ones stay such.
        controls = {self.bos, self.eos, vocab.special("padding")}
        is_added = np.isin(kinds, (TokenType.CONTROL, TokenType.USER_DEFINED))
        for token in np.flatnonzero(is_added).tolist():
            framing = texts[token] in (b"<pad>", b"<bos>", b"<eos>", b"<s>", b"</s>")
            if types[token] == TokenType.CONTROL and (framing or (token in controls and token < 4)):
                continue
            texts[token] = texts[token].replace(b" ", SPACE)
            scores[token], types[token] = 0.0, TokenType.USER_DEFINED
        return texts, scores, types

    def charsmap(self) -> bytes:
        """Return the normalizer's rules, which are empty for a model that has none."""
        if "tokenizer.ggml.precompiled_charsmap" not in self.vocab.file.metadata:
            return b""
        return self.vocab.numbers("precompiled_charsmap", "iu").astype(np.uint8).tobytes()

    def _proto(self) -> bytes:
        vocab = self.vocab
        texts, scores, types = self.pieces_as_trained()
        trainer = _field(MODEL_TYPE, UNIGRAM_MODEL if self.unigram else BPE_MODEL)
        trainer += _field(BYTE_FALLBACK, types.count(TokenType.BYTE) == 256)
        # sentencepiece finds BOS and EOS by name. A chat model's file may name its end of turn
        # as EOS, which is not the piece that the original model has.
        ends = ((BOS_PIECE, self.bos, b"<bos>"), (EOS_PIECE, self.eos, b"<eos>"))
        for number, token, usual in ends:
            if token is not None and token < len(types) and types[token] == TokenType.CONTROL:
                trainer += _field(number, texts[token])
            elif usual in texts:
                trainer += _field(number, usual)
        normalizer = _field(ADD_DUMMY_PREFIX, self.space_prefix)
        normalizer += _field(
            REMOVE_EXTRA_WHITESPACES, vocab.flag("remove_extra_whitespaces", False)
        )
        if charsmap := self.charsmap():
            normalizer += _field(PRECOMPILED_CHARSMAP, charsmap)
        pieces = _pieces(texts, scores, types)
        return pieces + _field(TRAINER_SPEC, trainer) + _field(NORMALIZER_SPEC, normalizer)

    def _encode(self, text: str) -> list[int]:
        return self.model.encode(text)

    def _bytes(self, token: int) -> bytes:
        if self.vocab.types[token] == TokenType.UNKNOWN:
            return " \u2047 ".encode()  # As sentencepiece shows it.
        return piece_bytes(self.vocab.tokens.raw[token], self.vocab.types[token])
