"""A file's vocabulary, checked, and the interface that every tokenizer shares."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from gguf import TokenType

from ..container import GGUFFile, Strings
from ..errors import GGUFError

_CHUNK = 2048
_BETWEEN_WORDS = re.compile("(?<=[A-Za-z]) (?=[A-Za-z])")
_PADDING = re.compile(rb"\[PAD[0-9]+\]")
_CONVERT = "Use a GGUF made by llama.cpp's converter, which stores the tokenizer."
# Python's `surrogateescape` decodes a byte that is no part of a character to one of these.
_STRAY_BYTES = {0xDC00 + byte: f"<0x{byte:02X}>" for byte in range(128, 256)}


def with_bytes_spelled(data: bytes) -> str:
    return data.decode(errors="surrogateescape").translate(_STRAY_BYTES)


class Vocabulary:
    def __init__(self, file: GGUFFile) -> None:
        self.file, self.kind = file, file.get("tokenizer.ggml.model", "")
        if not self.kind or "tokenizer.ggml.tokens" not in file.metadata:
            raise GGUFError(file.path, "the file holds no tokenizer, and one is needed", _CONVERT)
        self.tokens = self.strings("tokens")
        if not self.tokens:
            raise self.inconsistent("it has no tokens")
        if "tokenizer.ggml.token_type" in file.metadata:
            self.types: list[int] = self.per_token("token_type", "iu").tolist()
        else:
            self.types = [TokenType.NORMAL] * len(self.tokens)
        if not set(self.types) <= set(TokenType):
            raise self.inconsistent("it has an unknown token type")
        # Older converters gave the padding at the end other types.
        for token in reversed(range(len(self.tokens))):
            if not _PADDING.fullmatch(self.tokens.raw[token]):
                break
            self.types[token] = TokenType.UNUSED

    def inconsistent(self, why: str) -> GGUFError:
        return GGUFError(self.file.path, f"the tokenizer is inconsistent: {why}", _CONVERT)

    def strings(self, name: str) -> Strings:
        value = self.file.metadata.get(f"tokenizer.ggml.{name}")
        if not isinstance(value, Strings):
            raise self.inconsistent(f"it has no list of {name}")
        return value

    def numbers(self, name: str, kinds: str) -> np.ndarray:
        value = self.file.metadata.get(f"tokenizer.ggml.{name}")
        if not isinstance(value, np.ndarray) or value.dtype.kind not in kinds:
            raise self.inconsistent(f"it has no list of {name}")
        return value

    def per_token(self, name: str, kinds: str) -> np.ndarray:
        values = self.numbers(name, kinds)
        if len(values) != len(self.tokens):
            raise self.inconsistent(f"it has {len(self.tokens)} tokens but {len(values)} {name}")
        return values

    def special(self, name: str, default: int | None = None) -> int | None:
        """Return the id of `bos`, `eos`, `unknown` or `padding`, if the vocabulary has one."""
        key = f"tokenizer.ggml.{name}_token_id"
        token = self.file.get(key, 0) if key in self.file.metadata else default
        # Converters write an id of -1, signed or not, for "none".
        if token is None or token in (-1, 0xFFFFFFFF):
            return None
        if 0 <= token < len(self.tokens):
            return token
        if key in self.file.metadata:
            raise self.inconsistent(f"its {name} id is {token}, of {len(self.tokens)} tokens")
        return None

    def flag(self, name: str, default: bool) -> bool:
        return self.file.get(f"tokenizer.ggml.{name}", default)


class Tokenizer(ABC):
    """A tokenizer of any kind, which turns text into ids and back."""

    # Whether encoding puts a space before the text, which decoding takes away again.
    space_prefix = False
    # How tokens spell a space, if a long text may be cut at one.
    spaces: tuple[str, ...] = ()

    def __init__(
        self,
        vocab: Vocabulary,
        add_bos: bool,
        add_eos: bool,
        bos: int | None = None,
        eos: int | None = None,
    ) -> None:
        """Read the special tokens. The arguments are the defaults for what the file leaves out."""
        self.vocab = vocab
        self.bos, self.eos = vocab.special("bos", bos), vocab.special("eos", eos)
        self.before = (
            [self.bos] if self.bos is not None and vocab.flag("add_bos_token", add_bos) else []
        )
        self.after = (
            [self.eos] if self.eos is not None and vocab.flag("add_eos_token", add_eos) else []
        )

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _bytes(self, token: int) -> bytes:
        """Return the bytes that an ordinary token stands for."""

    @cached_property
    def _words_are_apart(self) -> bool:
        across = f"[A-Za-z](?:{'|'.join(self.spaces)})".encode()
        return bool(self.spaces) and not re.search(across, b"\0".join(self.vocab.tokens.raw))

    def _chunks(self, text: str) -> Iterator[str]:
        """Cut a long text where no token can cross, since merging slows outside the CPU's cache."""
        start = 0
        while len(text) - start > _CHUNK and self._words_are_apart:
            if (gap := _BETWEEN_WORDS.search(text, start + _CHUNK)) is None:
                break
            yield text[start : gap.start()]
            start = gap.end() if self.space_prefix else gap.start()
        yield text[start:]

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Return a text's ids. `special` adds the BOS and EOS that the model expects."""
        ids = [token for chunk in self._chunks(text) for token in self._encode(chunk)]
        return self.before + ids + self.after if special else ids

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """Return the text of these ids. `special` keeps control tokens."""
        parts, first = [], self.space_prefix
        for token in self._checked(ids):
            kind = self.vocab.types[token]
            if kind == TokenType.CONTROL:
                parts.append(self.vocab.tokens.raw[token] if special else b"")
            elif kind != TokenType.UNUSED:
                data = self._bytes(token)
                parts.append(
                    data.removeprefix(b" ") if first and kind != TokenType.UNKNOWN else data
                )
                first = False
        return b"".join(parts).decode(errors="replace")

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Return each token as the file spells it."""
        return [self.vocab.tokens[token] for token in self._checked(ids)]

    def texts(self, ids: Iterable[int]) -> list[str]:
        """Return the text of each token. A part of a character is shown as its bytes, as <0xE7>."""
        markers = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
        return [
            self.vocab.tokens[token]
            if self.vocab.types[token] in markers
            else with_bytes_spelled(self._bytes(token))
            for token in self._checked(ids)
        ]

    def lost_characters(self, text: str) -> list[str]:
        """List a text's characters that become the unknown token, and so are lost to the model."""

        def has_unknown(part: str) -> bool:
            ids = self.encode(part, special=False)
            return any(self.vocab.types[token] == TokenType.UNKNOWN for token in ids)

        return list(filter(has_unknown, dict.fromkeys(text))) if has_unknown(text) else []

    def _checked(self, ids: Iterable[int]) -> Iterable[int]:
        count = len(self.vocab.tokens)
        for token in ids:
            if not 0 <= token < count:
                found = f"the tokenizer has no id {token}"
                raise GGUFError(self.vocab.file.path, found, f"Its ids run from 0 to {count - 1}.")
            yield token
