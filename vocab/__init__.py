"""Tokenizers rebuilt from a GGUF file's metadata. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable

from ..container import GGUFFile
from ..errors import GGUFError, brief
from . import bpe, rwkv, spiece
from .vocabulary import Tokenizer, Vocabulary

__all__ = ["KINDS", "Tokenizer", "load_tokenizer"]

# The keys are values of `tokenizer.ggml.model`, as in llama.cpp's `llama_vocab::impl::load`.
KINDS: dict[str, Callable[[Vocabulary], Tokenizer]] = {
    "llama": spiece.SentencePiece,
    "t5": spiece.SentencePiece,
    "gpt2": bpe.BPE,
    "gemma4": bpe.BPE,
    "rwkv": rwkv.RWKV,
}


def load_tokenizer(file: GGUFFile) -> Tokenizer:
    vocab = Vocabulary(file)
    if vocab.kind not in KINDS:
        found = f"the tokenizer is of the unknown kind '{brief(vocab.kind)}'"
        raise GGUFError(file.path, found, f"lazygguf reads {', '.join(KINDS)}.")
    return KINDS[vocab.kind](vocab)
