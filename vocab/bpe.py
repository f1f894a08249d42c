"""Tokenizers made of merges: byte-level BPE (`gpt2`) and Gemma 4's BPE on characters.

llama.cpp runs them in `llm_tokenizer_bpe_session`. Here they are rebuilt for `tokenizers`.
"""

from __future__ import annotations

import logging

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from ..errors import GGUFError, brief, printable
from .pre_tokenizers import RULES, PreTokenizer
from .spiece import piece_bytes
from .vocabulary import Tokenizer, Vocabulary

logger = logging.getLogger("lazygguf")

# GPT-2 writes a byte as itself if it is visible, and the others as U+0100 onwards.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(256 + i): bytes([byte]) for i, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}

# ComfyUI's templates need these whole, and the converter may have stored them as ordinary tokens.
_GEMMA4_MARKERS = frozenset(
    [
        "<|turn>",
        "<turn|>",
        "<|think|>",
        "<|channel>",
        "<channel|>",
        "<|image>",
        "<|image|>",
        "<image|>",
        "<|audio>",
        "<|audio|>",
        "<audio|>",
        "<|video|>",
    ]
)


def token_bytes(token: str) -> bytes:
    return b"".join([_BYTES.get(character) or character.encode() for character in token])


def _pre_tokenizer_of(vocab: Vocabulary) -> PreTokenizer:
    if vocab.kind == "gemma4":
        return PreTokenizer((), add_bos=True)
    name, path = vocab.file.get("tokenizer.ggml.pre", ""), vocab.file.path
    if not name:
        logger.warning(
            "%s has no tokenizer.ggml.pre, so llama.cpp's default split rules are used. "
            "Ids may differ from the original tokenizer's.",
            printable(path),
        )
    elif name not in RULES:
        found = f"the tokenizer's split rules '{brief(name)}' (tokenizer.ggml.pre) are unknown"
        raise GGUFError(path, found, f"lazygguf knows {', '.join(sorted(RULES))}.")
    return RULES[name or "default"]


def pre_tokenizer(pre: PreTokenizer) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def _merges(vocab: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in vocab.strings("merges"):
        space = merge.find(" ", 1)
        left, right = merge[:space], merge[space + 1 :]
        if space < 0 or left not in ids or right not in ids or left + right not in ids:
            raise vocab.inconsistent(f"the merge '{brief(merge)}' is not of its tokens")
        merges.append((left, right))
    return merges


def on_characters(
    ids: dict[str, int], merges: list[tuple[str, str]], unk_token: str | None
) -> tokenizers.Tokenizer:
    """Build a BPE that spells spaces as SentencePiece does, and falls back on bytes."""
    unknown = {"unk_token": unk_token} if unk_token else {}
    model = tokenizers.Tokenizer(
        models.BPE(ids, merges, fuse_unk=True, byte_fallback=True, **unknown)
    )
    model.normalizer = normalizers.Replace(" ", "\u2581")
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    model.decoder = decoders.Sequence(steps)
    return model


class BPE(Tokenizer):
    def __init__(self, vocab: Vocabulary) -> None:
        pre = _pre_tokenizer_of(vocab)
        super().__init__(vocab, pre.add_bos, False)
        self.byte_level = vocab.kind == "gpt2"
        self.spaces = (" ",) if self.byte_level else (" ", "\u2581")
        ids: dict[str, int] = {}
        for token, (text, kind) in enumerate(zip(vocab.tokens, vocab.types, strict=True)):
            if kind != TokenType.UNUSED:
                ids.setdefault(text, token)
        merges = _merges(vocab, ids)
        if self.byte_level:
            self.model = self._on_bytes(ids, merges, pre)
        else:
            self.model = on_characters(ids, merges, "<unk>" if "<unk>" in ids else None)
        markers = frozenset() if self.byte_level else _GEMMA4_MARKERS
        whole = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        self.model.add_tokens(
            [
                AddedToken(text, normalized=False, special=vocab.types[token] == TokenType.CONTROL)
                for text, token in ids.items()
                if vocab.types[token] in whole or text in markers
            ]
        )

    def _on_bytes(
        self, ids: dict[str, int], merges: list[tuple[str, str]], pre: PreTokenizer
    ) -> tokenizers.Tokenizer:
        model = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=pre.ignore_merges))
        if pre.nfc:
            model.normalizer = normalizers.NFC()
        model.pre_tokenizer = pre_tokenizer(pre)
        model.decoder = decoders.ByteLevel()
        return model

    def _encode(self, text: str) -> list[int]:
        return self.model.encode(text, add_special_tokens=False).ids

    def _bytes(self, token: int) -> bytes:
        raw, kind = self.vocab.tokens.raw[token], self.vocab.types[token]
        if not self.byte_level:
            return piece_bytes(raw, kind)
        return raw if kind == TokenType.USER_DEFINED else token_bytes(self.vocab.tokens[token])
