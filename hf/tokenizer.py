"""A file's vocabulary as the tokenizer that transformers has for the original model.

For a SentencePiece model that is its conversion to `tokenizers`, whose ids differ from those of
sentencepiece itself where a text spells a control token or begins with a space.
"""

from __future__ import annotations

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from ..container import GGUFFile
from ..errors import GGUFError, brief
from ..vocab import load_tokenizer
from ..vocab.bpe import BPE, on_characters
from ..vocab.spiece import SPACE, SentencePiece
from ..vocab.vocabulary import Tokenizer

_SPACE = SPACE.decode()
# T5's tokenizer adds these after the pieces. The converter stores their rows as padding.
_SENTINELS = [f"<extra_id_{number}>" for number in reversed(range(100))]


def _unigram(texts: list[str], scores: list[float], unknown: int) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.Unigram(list(zip(texts, scores, strict=True)), unknown))
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(_SPACE, "always")]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.Metaspace(_SPACE, "always")
    return backend


def _merges(texts: list[str], scores: list[float], types: list[int]) -> list[tuple[str, str]]:
    """List each way to make a piece of two others, in the order in which sentencepiece merges."""
    normal = [token for token, kind in enumerate(types) if kind == TokenType.NORMAL]
    pieces = {texts[token] for token in normal}
    in_order = (texts[token] for token in sorted(normal, key=lambda token: -scores[token]))
    splits = ((text[:at], text[at:]) for text in in_order for at in range(1, len(text)))
    return [(left, right) for left, right in splits if left in pieces and right in pieces]


def _bpe(
    texts: list[str], merges: list[tuple[str, str]], unknown: int, space_prefix: bool
) -> tokenizers.Tokenizer:
    ids = {text: token for token, text in enumerate(texts)}
    backend = on_characters(ids, merges, texts[unknown])
    if space_prefix:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Strip(" ", left=1)])
    return backend


def _from_sentencepiece(ours: SentencePiece) -> tokenizers.Tokenizer:
    vocab, (pieces, scores, types) = ours.vocab, ours.pieces_as_trained()
    texts, unknown = [piece.decode() for piece in pieces], types.index(TokenType.UNKNOWN)
    if ours.unigram:
        has_room = len(vocab.tokens) >= len(texts) + len(_SENTINELS)
        sentinels = _SENTINELS if has_room and not any("<extra_id_" in t for t in texts) else []
        backend = _unigram(texts + sentinels, scores + [0.0] * len(sentinels), unknown)
        backend.add_special_tokens(sentinels)
        if charsmap := ours.charsmap():
            backend.normalizer = normalizers.Precompiled(charsmap)
    else:
        backend = _bpe(texts, _merges(texts, scores, types), unknown, ours.space_prefix)
    added = []
    for token, kind in enumerate(types):
        # The converter calls Gemma's unused pieces control tokens, which they are not.
        is_control = vocab.types[token] == TokenType.CONTROL and "<unused" not in texts[token]
        if is_control or kind == TokenType.UNKNOWN:
            added.append(AddedToken(texts[token], normalized=False, special=True))
        elif kind == TokenType.USER_DEFINED:
            added.append(AddedToken(texts[token], normalized=True))
    backend.add_tokens(added)
    return backend


def _post_processor(ours: Tokenizer) -> processors.PostProcessor:
    """Add BOS and EOS as the file says. They go by their ids, since a template cannot quote."""
    before, after = ([f"id{token}" for token in ids] for ids in (ours.before, ours.after))
    special_tokens = [
        {"id": f"id{token}", "ids": [token], "tokens": [ours.vocab.tokens[token]]}
        for token in {*ours.before, *ours.after}
    ]
    first, second = ([*before, text, *after] for text in ("$A", "$B"))
    return processors.TemplateProcessing(first, first + second, special_tokens)


def transformers_tokenizer(file: GGUFFile) -> transformers.PreTrainedTokenizerFast:
    """Build a file's tokenizer. It has no chat template, since that is a program of the file's."""
    ours = load_tokenizer(file)
    if isinstance(ours, SentencePiece):
        backend = _from_sentencepiece(ours)
    elif isinstance(ours, BPE):
        backend = ours.model
    else:
        found = f"transformers has no tokenizer of the kind '{brief(ours.vocab.kind)}'"
        raise GGUFError(file.path, found, "Use a GGUF made by llama.cpp's converter.")
    backend.post_processor = _post_processor(ours)
    ids = {
        "bos_token": ours.bos,
        "eos_token": ours.eos,
        "unk_token": ours.vocab.special("unknown", backend.token_to_id("<unk>")),
        "pad_token": ours.vocab.special("padding", backend.token_to_id("<pad>")),
    }
    if ids["pad_token"] is None:  # As pipelines do for Llama 3, which has none.
        ids["pad_token"] = ours.eos
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{name: backend.id_to_token(token) for name, token in ids.items() if token is not None},
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=file.get("{arch}.context_length", 0) or None,
        padding_side="left" if file.architecture.startswith("gemma") else "right",
    )
