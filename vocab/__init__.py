"""Tokenizers rebuilt from a GGUF file's metadata. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable

from ..container import GGUFFile
from ..errors import GGUFError, brief
from . import bpe, rwkv, spiece, tekken
from .table import Tokenizer, Vocabulary

__all__ = ["KINDS", "PAYLOADS", "Tokenizer", "load_tokenizer", "payload"]

# By `tokenizer.ggml.model`.
KINDS: dict[str, Callable[[Vocabulary], Tokenizer]] = {
    "llama": spiece.SentencePiece,
    "t5": spiece.SentencePiece,
    "gpt2": bpe.Merges,
    "gemma4": bpe.Merges,
    "rwkv": rwkv.LongestMatch,
}

# What ComfyUI takes in a state dict: the kinds that each is made from, and how.
PAYLOADS: dict[str, tuple[tuple[str, ...], Callable[[Vocabulary], bytes]]] = {
    "spiece_model": (("llama", "t5"), lambda vocab: spiece.SentencePiece(vocab).proto),
    "tokenizer_json": (("gpt2", "gemma4"), lambda vocab: bpe.Merges(vocab).model.to_str().encode()),
    "tekken_model": (("gpt2",), tekken.tekken_json),
}


def load_tokenizer(file: GGUFFile) -> Tokenizer:
    vocab = Vocabulary(file)
    if vocab.kind not in KINDS:
        found = f"the tokenizer is of the unknown kind '{brief(vocab.kind)}'"
        raise GGUFError(file.path, found, f"lazygguf reads {', '.join(KINDS)}.")
    return KINDS[vocab.kind](vocab)


def payload(file: GGUFFile, key: str) -> bytes:
    vocab, (kinds, build) = Vocabulary(file), PAYLOADS[key]
    if vocab.kind not in kinds:
        raise GGUFError(
            file.path,
            f"the tokenizer is of the kind '{brief(vocab.kind)}', which cannot give a {key}",
            "Use a GGUF converted from a model folder that had its original tokenizer file.",
        )
    return build(vocab)
