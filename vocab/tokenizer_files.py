"""The tokenizer files that ComfyUI reads out of a state dict, rebuilt from a GGUF's vocabulary.

For the other families, ComfyUI ships the tokenizer itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..container import GGUFFile
from ..errors import GGUFError, brief
from .bpe import BPE
from .spiece import SentencePiece
from .tekken import tekken_json
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class TokenizerFile:
    """A tokenizer's file that ComfyUI takes from a state dict.

    `key` is its name in a state dict, and `kinds` the `tokenizer.ggml.model`s that give it.
    """

    key: str
    kinds: tuple[str, ...]
    build: Callable[[Vocabulary], bytes]

    def rebuild(self, file: GGUFFile) -> bytes:
        vocab = Vocabulary(file)
        if vocab.kind not in self.kinds:
            kind = brief(vocab.kind)
            raise GGUFError(
                file.path,
                f"the tokenizer is of the kind '{kind}', which cannot give a {self.key}",
                "Use a GGUF converted from a model folder that had its original tokenizer file.",
            )
        return self.build(vocab)


def _spiece_model(vocab: Vocabulary) -> bytes:
    return SentencePiece(vocab).proto


def _tokenizer_json(vocab: Vocabulary) -> bytes:
    return BPE(vocab).model.to_str().encode()


SPIECE_MODEL = TokenizerFile("spiece_model", ("llama", "t5"), _spiece_model)
TOKENIZER_JSON = TokenizerFile("tokenizer_json", ("gpt2", "gemma4"), _tokenizer_json)
TEKKEN_MODEL = TokenizerFile("tekken_model", ("gpt2",), tekken_json)

TOKENIZER_FILES = (SPIECE_MODEL, TOKENIZER_JSON, TEKKEN_MODEL)

# YuE2 has no family here, but a file of it with original names holds its tokenizer too.
TOKENIZER_KEYS = frozenset([*(file.key for file in TOKENIZER_FILES), "yue2_tokenizer_json"])
