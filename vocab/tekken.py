"""Mistral's `tekken.json`, from which ComfyUI derives its own merges.

This is the way back from the converter's `_set_vocab_mistral`.
"""

from __future__ import annotations

import base64
import json
from itertools import takewhile

from gguf import TokenType

from .bpe import token_bytes
from .pre_tokenizers import RULES
from .vocabulary import Vocabulary


def tekken_json(vocab: Vocabulary) -> bytes:
    """Rebuild the `tekken.json` of a vocabulary.

    A token's id is its rank plus the number of special tokens, which all come first.
    """
    tokens, types = list(vocab.tokens), list(vocab.types)
    while types and types[-1] == TokenType.UNUSED:
        del tokens[-1], types[-1]
    added = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    specials = len(list(takewhile(added.__contains__, types)))
    if any(kind != TokenType.NORMAL for kind in types[specials:]):
        raise vocab.inconsistent("it has special tokens among the ordinary ones, unlike Tekken")
    document = {
        "config": {
            "pattern": RULES["tekken"].patterns[0],
            "num_vocab_tokens": len(tokens) - specials,
            "default_vocab_size": len(tokens),
            "default_num_special_tokens": specials,
        },
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": types[rank] == TokenType.CONTROL}
            for rank, token in enumerate(tokens[:specials])
        ],
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token_bytes(token)).decode()}
            for rank, token in enumerate(tokens[specials:])
        ],
    }
    return json.dumps(document).encode()
